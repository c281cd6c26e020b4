"""The agent's tags: formatting, parsing, and escaping them in untrusted text."""

import re
from collections.abc import Callable, Iterable

from sarl.data.types import Passage

_TAGS = (
    *("think", "search", "access", "information", "answer"),
    *("constraints", "analysis", "verdict", "refine", "judge", "notes", "plan"),
    *("tool_call", "tool_response"),
)
_FIELD = re.compile(r"<(\w+)>(.*?)</\1>", re.DOTALL)
_OBSERVATION = re.compile(r"<information>\s*(.*?)\s*</information>", re.DOTALL)
# Possessive quantifiers keep the match linear in a run of whitespace.
TAG_START = re.compile(rf"<(?=\s*+/?\s*+(?:{'|'.join(_TAGS)})\s*+>)", re.IGNORECASE)


def escape_tags(text: str) -> str:
    """Escape the agent's tags, so that `text` cannot open or close a field."""
    return TAG_START.sub("&lt;", text)


def wrap_in_tag(tag: str, text: str) -> str:
    return f"<{tag}> {escape_tags(text)} </{tag}>"


def format_passages(passages: Iterable[Passage]) -> str:
    """Return one `title: text` line for each passage. Code and tables keep their lines."""
    return "\n".join(map(_format_passage, passages)) or "No passage matches."


def _format_passage(passage: Passage) -> str:
    if not passage.has_layout:
        return " ".join(f"{passage.title}: {passage.text}".removeprefix(": ").split())
    # Indented, so that no line can imitate the start of another passage.
    lines = (f"  {line}".rstrip() for line in passage.text.splitlines())
    return "\n".join([f"{' '.join(passage.title.split())}:", *lines])


def wrap_observation(text: str) -> str:
    return f"<information>\n{escape_tags(text)}\n</information>"


def format_observation(passages: Iterable[Passage]) -> str:
    return wrap_observation(format_passages(passages))


def parse_field(tag: str, text: str) -> str:
    """Return the content of the last closed `tag` in `text`, or "" if there is none."""
    prefix, closing_tag, _ = text.rpartition(f"</{tag}>")
    _, opening_tag, content = prefix.rpartition(f"<{tag}>")
    return content.strip() if opening_tag and closing_tag else ""


def parse_fields(example: str) -> list[tuple[str, str]]:
    """Return the tag and the content of each field in a few-shot example."""
    return [(tag, content.strip()) for tag, content in _FIELD.findall(example)]


def remove_tag(tag: str, example: str) -> str:
    """Return a few-shot example without its `tag` fields."""
    return re.sub(rf"<{tag}>.*?</{tag}>\n?", "", example, flags=re.DOTALL)


def parse_observations(example: str) -> list[str]:
    """Return the content of each observation in a few-shot example."""
    return _OBSERVATION.findall(example)


def insert_after_observations(example: str, build_field: Callable[[str], str]) -> str:
    """Insert `build_field(content)` after each observation of a few-shot example."""
    return _OBSERVATION.sub(lambda match: f"{match[0]}\n{build_field(match[1])}", example)
