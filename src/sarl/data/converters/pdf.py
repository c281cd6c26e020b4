"""The text of a PDF in reading order, with one section a page."""

import re
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from sarl.data.converters.sections import Document, Section, import_library

# In points. A space between words is 3 or 4.
MIN_GUTTER_WIDTH = 10
MIN_COLUMN_LINES = 3
MIN_WORDS_PER_LINE = 4


class _Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float


def read_pdf(path: Path) -> Document:
    with closing(import_library("pypdfium2").PdfDocument(path)) as document:
        texts = [_read_page(page.get_textpage()) for page in document]
    sections = [
        Section([text], anchor=f"page={number}", page_number=number)
        for number, text in enumerate(texts, 1)
        if text
    ]
    empty_count = len(texts) - len(sections)
    warning = f"{empty_count} of {len(texts)} pages have no text and need OCR if they are scans"
    return Document(sections, warning=warning if empty_count else "")


def _read_page(page: Any) -> str:
    """Return the text in drawing order, except where it alternates between columns of prose."""
    text = page.get_text_bounded()
    boxes = [_Box(*page.get_rect(index)) for index in range(page.count_rects())]
    for is_split, lines in groupby(_group_lines(boxes), lambda line: len(_find_columns(line)) > 1):
        if is_split:
            columns = _find_columns([box for line in lines for box in line])
            column_texts = [page.get_text_bounded(*column).strip() for column in columns]
            if all(map(_is_prose, column_texts)):
                interleaved_text = page.get_text_bounded(*_enclose_boxes(columns))
                text = text.replace(interleaved_text, "\n\n".join(column_texts), 1)
    # U+0002 marks a hyphen at a line break. A break before a lower-case letter is only layout,
    # and the others may separate the rows of a table.
    return re.sub(r" ?\n(?=[a-z])", " ", re.sub("[\x02\r]", "", text)).strip()


def _group_lines(boxes: list[_Box]) -> Iterator[list[_Box]]:
    """Yield each run of consecutive boxes that are side by side."""
    line: list[_Box] = []
    for box in boxes:
        if line and not (box.bottom < line[0].top and line[0].bottom < box.top):
            yield line
            line = []
        line.append(box)
    if line:
        yield line


def _find_columns(boxes: list[_Box]) -> list[_Box]:
    """Return the bounds of the groups of `boxes` that gutters separate, from left to right."""
    columns: list[_Box] = []
    for box in sorted(boxes):
        if columns and box.left - columns[-1].right < MIN_GUTTER_WIDTH:
            box = _enclose_boxes([columns.pop(), box])
        columns.append(box)
    return columns


def _enclose_boxes(boxes: list[_Box]) -> _Box:
    lefts, bottoms, rights, tops = zip(*boxes, strict=True)
    return _Box(min(lefts), min(bottoms), max(rights), max(tops))


def _is_prose(column: str) -> bool:
    """Return whether sentences run across the lines of `column`, as they do not in a table."""
    lines = column.splitlines()
    return (
        len(lines) >= MIN_COLUMN_LINES
        and len(column.split()) >= MIN_WORDS_PER_LINE * len(lines)
        and 2 * sum(line[:1].islower() for line in lines) > len(lines)
    )
