"""Print results to standard output. Text from passages, models and file names is never markup."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sarl.data.types import Passage

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")
_MARKDOWN_SYNTAX = re.compile(r"[\\|*_`<]|\](?=\()")
_METRIC_LABELS = {
    "em": "EM",
    "f1": "F1",
    "squad_em": "SQuAD-EM",
    "squad_f1": "SQuAD-F1",
    "cover_em": "cover-EM",
}
_UNLIMITED_WIDTH = 2**20


def remove_control_characters(text: str) -> str:
    """Replace each run of line breaks and terminal control characters with one space."""
    return _CONTROL_CHARACTERS.sub(" ", text)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_line(text: str) -> None:
    print(remove_control_characters(text))


def print_lines(text: str, indent: str = "") -> None:
    """Print `text` with its line breaks, and no other control character."""
    for line in text.expandtabs(4).splitlines():
        print_line(f"{indent}{line}".rstrip())


def print_passage(passage: "Passage") -> None:
    print_line(f"  [{passage.id}] {passage.title} ({passage.score:.2f})")
    if passage.link:
        print_line(f"    {passage.link}")
    print_lines(passage.text, indent="    ")


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print one line a row, never wrapped or truncated. All columns but the first align right."""
    from rich.console import Console
    from rich.table import Column, Table

    value_columns = (Column(justify="right") for _ in rows[0][1:])
    table = Table(Column(), *value_columns, box=None, show_header=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(remove_control_characters, row))
    console = Console(width=_UNLIMITED_WIDTH, height=1, markup=False, emoji=False, highlight=False)
    console.print(table)


def print_markdown_table(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` as a Markdown table whose header is the first row."""
    header, *body = ([_MARKDOWN_SYNTAX.sub(r"\\\g<0>", cell) for cell in row] for row in rows)
    for row in (header, ["---"] * len(header), *body):
        print_line(f"| {' | '.join(row)} |")


def print_metrics(
    rows: Iterable[tuple[str, Mapping[str, Any]]], keys: Sequence[str], show_intervals: bool = False
) -> None:
    """Print a table with a row for each (name, metrics) pair and a column for each of `keys`."""
    table = [["", *(_METRIC_LABELS.get(key, key.replace("_", " ")) for key in keys)]]
    for name, metrics in rows:
        table.append([name, *(_format_metric(metrics, key, show_intervals) for key in keys)])
    print_table(table)


def _format_metric(metrics: Mapping[str, Any], key: str, show_interval: bool) -> str:
    if (value := metrics[key]) is None:
        return "-"
    text = f"{value:.0f}" if key in ("n", "tokens") else f"{value:.3f}"
    if show_interval and key in metrics["intervals"]:
        text += " [{:.2f}, {:.2f}]".format(*metrics["intervals"][key])
    return text
