"""The multi-hop study's tables. A multi-hop figure is the mean over the three sets."""

from collections.abc import Callable, Iterable
from functools import partial
from statistics import fmean

from formatting import format_mean, format_table
from plan import Plan
from tables import BASELINE, MULTI_HOP_SETS, read_results

from sarl.evaluation.intervals import compute_difference_interval

RANDOM_VERDICTS = "random-verdicts"
# A revision repairs or breaks an answer if its F1 crosses this value.
CORRECT_F1 = 0.5
STOP_COLUMNS = {"its own choice": "stop", "its verdict": "verdict"}


def compute_auroc(pairs: Iterable[tuple[float, int]]) -> str:
    """Return the probability that a positive's score is above a negative's, or "" if undefined."""
    pairs = list(pairs)
    positives, negatives = ([s for s, label in pairs if label == y] for y in (1, 0))
    wins = [(p > n) + (p == n) / 2 for p in positives for n in negatives]
    return f"{fmean(wins):.2f}" if wins else ""


def _list_rows(result: dict, kinds: Iterable[str]) -> list[list[dict]]:
    """Return the questions of each kind that has any, as one dict each."""
    columns = {name: values for name, values in result.items() if isinstance(values, list)}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return list(filter(None, ([row for row in rows if row["kind"] == kind] for kind in kinds)))


def _get_scores(results: list[dict], name: str, kinds: Iterable[str]) -> list[list[float]]:
    """Return, for each kind, each question's mean over the seeds."""
    by_seed = [_list_rows(result, kinds) for result in results]
    return [
        [fmean(row[name] for row in seeds) for seeds in zip(*rows, strict=True)]
        for rows in zip(*by_seed, strict=True)
    ]


def _format_average(scores: list[list[float]], digits: int = 2) -> str:
    return f"{fmean(map(fmean, scores)):.{digits}f}" if scores else ""


def _format_paired_difference(first: list[list[float]], second: list[list[float]]) -> str:
    if not second or first == second:
        return ""
    sets = zip(first, second, strict=True)
    differences = [[a - b for a, b in zip(*pair, strict=True)] for pair in sets]
    low, high = compute_difference_interval(differences)
    return f"{fmean(map(fmean, differences)):+.2f} [{low:+.2f}, {high:+.2f}]"


def format_systems_table(plan: Plan, part: str) -> str:
    systems = read_results(plan, part)
    f1 = {name: _get_scores(results, "f1", MULTI_HOP_SETS) for name, results in systems.items()}
    references = [name for name in (BASELINE, RANDOM_VERDICTS) if name in systems]
    rows = [
        [
            f"`{name}`",
            len(results),
            f"{fmean(result.get('minutes', 0) for result in results):.0f}",
            format_mean(*f1[name]),
            *(_format_paired_difference(f1[name], f1[other]) for other in references),
            " / ".join(_format_average([scores]) for scores in f1[name]),
            _format_average(_get_scores(results, "evidence", MULTI_HOP_SETS[:2])),
            _format_average(_get_scores(results, "searches", MULTI_HOP_SETS), 1),
            _format_average(_get_scores(results, "f1", ["guessable"])),
            _format_average(_get_scores(results, "f1", ["nq"])),
            _format_average(_get_scores(results, "searches", ["nq"]), 1),
        ]
        for name, results in systems.items()
    ]
    header = ["", "seeds", "minutes", "F1", *(f"minus `{name}`" for name in references)]
    header += ["F1 by set", "all evidence", "searches", "guessable F1", "NQ F1", "NQ searches"]
    return format_table(header, rows)


def _find_stop_index(row: dict, name: str) -> int:
    return next((i for i, value in enumerate(row[name]) if value > 0.5), len(row[name]) - 1)


def format_stopping_table(plan: Plan, part: str) -> str:
    """Score each rule for stopping on the depth probe's trajectories."""
    table = []
    for name, [result] in read_results(plan, part).items():
        sets = _list_rows(result, MULTI_HOP_SETS)
        rules: dict[str, Callable[[dict], int]] = {
            rule: partial(_find_stop_index, name=column) for rule, column in STOP_COLUMNS.items()
        }
        for count in range(1, result["recipe"].get("min_searches", 1) + 1):
            rules[f"search {count}"] = lambda row, count=count: count - 1
        for rule, get_index in rules.items():
            column = STOP_COLUMNS.get(rule)
            f1, evidence = (
                [[row[key][get_index(row)] for row in rows] for rows in sets]
                for key in ("f1", "evidence")
            )
            states = (
                (row[column][index], row["evidence"][index])
                for rows in sets
                for row in rows
                for index in range(_find_stop_index(row, "stop") + 1)
            )
            searches = [[get_index(row) + 1 for row in rows] for rows in sets]
            cells = format_mean(*f1), _format_average(evidence[:2]), _format_average(searches, 1)
            table.append([f"`{name}`", rule, *cells, compute_auroc(states) if column else ""])
    return format_table(["", "stops at", "F1", "all evidence", "searches", "AUROC"], table)


def format_revision_table(plan: Plan, part: str) -> str:
    """Random verdicts send back as many answers as the model's own, and are an expectation."""
    table = []
    for name, [result] in read_results(plan, part).items():
        rows = [row for rows in _list_rows(result, MULTI_HOP_SETS) for row in rows]
        incomplete = [row for row in rows if not row["evidence"]]
        changes = [(row["text_f1"] >= CORRECT_F1) - (row["f1"] >= CORRECT_F1) for row in rows]
        revised = [c for c, row in zip(changes, rows, strict=True) if row["verdict"] <= 0.5]
        rate = len(revised) / len(rows)
        table.append(
            [
                f"`{name}`",
                len(rows),
                compute_auroc((row["verdict"], row["evidence"]) for row in rows),
                *(
                    f"{sum(row[f'{kind}_found'] for row in incomplete)} of {len(incomplete)}"
                    for kind in ("text", "bare")
                ),
                f"{revised.count(1)} / {revised.count(-1)}",
                f"{rate * changes.count(1):.1f} / {rate * changes.count(-1):.1f}",
            ]
        )
    header = ["", "questions", "AUROC", "evidence added after the text", "after a bare verdict"]
    return format_table([*header, "repairs / breaks", "with random verdicts"], table)
