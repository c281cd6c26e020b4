"""Numbered passages in a prompt, and the markers such as [1] that cite them in an answer."""

import re
from collections.abc import Mapping, Sequence

from sarl.agent import protocol
from sarl.agent.episode import Turn
from sarl.data.types import Passage

# Code is matched so that it is skipped. An index such as `argv[1]`, or a link, is no marker.
_CODE_OR_MARKER = re.compile(
    r"(`++).*?(?:\1|\Z)|[\w)](?:\[\d+\])+"
    r"|(?P<space> ?)\[(?P<numbers>\d{1,3}(?:, ?\d{1,3})*)\](?!\()",
    re.DOTALL,
)
# What may still become a marker, a link or a multi-byte character.
_UNFINISHED_SUFFIX = re.compile(r"(?:\[[\d, ]*+\]?|\ufffd{1,3})\Z")


def format_numbered_passages(passages: Sequence[Passage]) -> str:
    numbered = enumerate(passages, 1)
    return "\n".join(f"[{n}] {protocol.format_passages([passage])}" for n, passage in numbered)


def parse_cited_answer(text: str, passages: Sequence[Passage]) -> Turn:
    """Return the answer turn for `text`, whose marker [n] refers to the nth of `passages`.

    Markers are renumbered in order of appearance. One that refers to no passage is removed.
    """
    cited_ids: list[str] = []

    def parse_numbers(match: re.Match[str]) -> list[int] | None:
        """Return None for code, and for what is more likely a value: [0], or [1, 2, 99]."""
        numbers = [int(number) for number in (match["numbers"] or "0").split(",")]
        is_value = min(numbers) < 1 or (len(numbers) > 1 and max(numbers) > len(passages))
        return None if is_value else numbers

    def renumber_marker(match: re.Match[str]) -> str:
        if (numbers := parse_numbers(match)) is None:
            return match[0]
        ids = dict.fromkeys(passages[n - 1].id for n in numbers if n <= len(passages))
        cited_ids.extend(passage_id for passage_id in ids if passage_id not in cited_ids)
        markers = "".join(f"[{cited_ids.index(passage_id) + 1}]" for passage_id in ids)
        return markers and match["space"] + markers

    answer = _CODE_OR_MARKER.sub(renumber_marker, text).strip()
    plain_text = _CODE_OR_MARKER.sub(lambda m: "" if parse_numbers(m) else m[0], text).strip()
    return Turn("answer", answer if plain_text else "", cited_ids=cited_ids, plain_text=plain_text)


def parse_answer_prefix(text: str, passages: Sequence[Passage]) -> str:
    """Return the part of the answer that no continuation of the unfinished `text` can change."""
    return parse_cited_answer(_UNFINISHED_SUFFIX.sub("", text), passages).text


def cite_passages(sources: Mapping[str, Passage]) -> Turn:
    """Return an answer with a paragraph for each text in `sources`, which cites its passage."""
    paragraphs = []
    for number, text in enumerate(sources, 1):
        ends_with_block = text.rpartition("\n")[2].lstrip().startswith(("```", "|"))
        paragraphs.append(f"{text}\n\n[{number}]" if ends_with_block else f"{text} [{number}]")
    answer, plain_text = "\n\n".join(paragraphs), "\n\n".join(sources)
    return Turn("answer", answer, cited_ids=[p.id for p in sources.values()], plain_text=plain_text)
