"""What every converter returns: a document's sections, each a list of Markdown blocks."""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from sarl.utils.imports import import_extra

MAX_LABEL_CHARACTERS = 80
HEADING_TAGS = tuple(f"h{level}" for level in range(1, 7))
import_library = partial(import_extra, extra="documents")


class UnreadableDocumentError(Exception):
    """A document cannot be converted faithfully. The message gives the cause."""


class CodeBlock(NamedTuple):
    code: str
    language: str = ""


class Table(NamedTuple):
    """Rows as Markdown lines, such as `| Basic | 30 |`."""

    header: str
    rows: list[str]


# A `str` is prose.
type Block = str | CodeBlock | Table


@dataclass
class Section:
    """Consecutive blocks with the same context.

    Attributes:
        headings: The enclosing headings and terms, outermost first.
        anchor: The fragment identifier that links to the section.
        term: The term that the blocks define, if any.
        links: The text and the `href` of each hyperlink.
        page_number: The page of a PDF, from 1.
    """

    blocks: list[Block] = field(default_factory=list)
    headings: tuple[str, ...] = ()
    anchor: str = ""
    term: str = ""
    links: list[tuple[str, str]] = field(default_factory=list)
    page_number: int | None = None


@dataclass
class Document:
    """`title` is empty if the document states none. `warning` says what could not be read."""

    sections: list[Section]
    title: str = ""
    warning: str = ""


def shorten_term(term: str) -> str:
    """Return a label for `term`: a long signature loses its parameters."""
    if len(term) > MAX_LABEL_CHARACTERS:
        term = re.sub(r"(?<=\w)\(.*", "(…)", term)
    return term if len(term) <= MAX_LABEL_CHARACTERS else f"{term[: MAX_LABEL_CHARACTERS - 1]}…"


def get_text(element: Any) -> str:
    """Return the text of an lxml HTML element, on one line."""
    return " ".join(element.text_content().split())
