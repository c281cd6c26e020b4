"""The core records: `Question` and `Passage`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote

MAX_QUESTION_CHARACTERS = 20_000
# Joins a long row's id and a content hash, in the id of each of its chunks but the first.
CHUNK_ID_SEPARATOR = "#chunk-"
# (role, content) for each message. The role is "user" or "assistant".
History = tuple[tuple[str, str], ...]
# A code fence, or the row below a table's header.
_LAYOUT_LINE = re.compile(r"^ *(```|\| --- \|)", re.MULTILINE)


@dataclass(frozen=True)
class Question:
    id: str
    question: str
    answers: tuple[str, ...]
    gold_ids: tuple[str, ...] = ()
    dataset: str = ""
    history: History = ()
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The row's other columns. They are never shown to the policy, logged or fingerprinted."""
    unanswerable: bool = False
    """Whether the corpus lacks the answer, so that the correct response is to abstain."""

    @property
    def prompt_text(self) -> str:
        """The question and its history, as the policy sees them."""
        return append_history(self.history, self.question)

    def dump_fields(self) -> dict[str, Any]:
        """Return every field but `metadata`."""
        return {name: value for name, value in vars(self).items() if name != "metadata"}

    def to_row(self) -> dict[str, object]:
        """Return the non-empty fields, as a row of a question file."""
        history = [{"role": role, "content": text} for role, text in self.history]
        fields = self.dump_fields() | {"history": history}
        return {name: value for name, value in fields.items() if value}


@dataclass(frozen=True)
class Passage:
    id: str
    title: str
    text: str
    url: str = ""
    score: float = 0.0
    anchor: str = ""
    """The fragment identifier of the passage's section in the document at `url`."""

    @property
    def link(self) -> str:
        """The `url` with the section's anchor: what a citation links to."""
        return f"{self.url}#{quote(self.anchor, safe='=:/')}" if self.anchor else self.url

    @property
    def has_layout(self) -> bool:
        """Whether `text` holds a code block or a table, whose line breaks carry meaning."""
        return bool(_LAYOUT_LINE.search(self.text))

    @property
    def titled_text(self) -> str:
        """What an encoder or a reranker reads."""
        return f"{self.title}\n{self.text}".strip()

    @property
    def row_id(self) -> str:
        """The id of the corpus row that this passage is, or is a chunk of."""
        return self.id.partition(CHUNK_ID_SEPARATOR)[0]

    @property
    def page(self) -> str:
        """The name of the document that this passage is part of."""
        return self.url or self.title or self.row_id


class Link(NamedTuple):
    """A hyperlink in a passage. `url` and `anchor` are those of the passages that it points to."""

    text: str
    url: str
    anchor: str


@dataclass(frozen=True)
class LinkedPassage(Passage):
    """A passage on its way into an index, which stores its links but keeps them out of results."""

    links: tuple[Link, ...] = ()


def append_history(history: Iterable[tuple[str, str]], question: str) -> str:
    # One line per message, so that its content cannot imitate another message.
    lines = [f"\n{role.title()}: {' '.join(text.split())}" for role, text in history]
    return f"{question}\nEarlier in this chat:{''.join(lines)}" if lines else question
