"""Rewrite an HTML table so that Markdown keeps each value in its column."""

from copy import deepcopy
from typing import Any

from sarl.data.converters.sections import HEADING_TAGS, get_text

MAX_COLUMN_SPAN = 50


def normalize_table(table: Any) -> None:
    """Give a data table one header row and no merged cells. Turn any other table into blocks."""
    rows = table.xpath("tr | *[self::thead or self::tbody or self::tfoot]/tr")
    header_count = next(
        (
            i
            for i, row in enumerate(rows)
            if row.xpath("td[normalize-space()][not(../parent::thead)]")
        ),
        0,
    )
    has_blocks = next(table.iterdescendants("pre", "dl", "table", *HEADING_TAGS), None) is not None
    parts = [*table.findall("caption"), *(cell for row in rows for cell in row.xpath("td | th"))]
    has_stray_text = _count_characters(table) > sum(map(_count_characters, parts))
    if len(rows) < 2 or has_stray_text or (has_blocks and not header_count):
        _convert_to_blocks(table)
        return
    grid = _expand_merged_cells(rows)
    header_count = max(1, header_count)
    names = [
        " ".join(dict.fromkeys(filter(None, map(get_text, column))))
        for column in zip(*grid[:header_count], strict=True)
    ]
    grid[:header_count] = [[table.makeelement("th") for _ in names]]
    for cell, name in zip(grid[0], names, strict=True):
        cell.text = name
    for caption in table.findall("caption"):
        caption.tag = "p"
        table.addprevious(caption)
    table[:] = [table.makeelement("tr") for _ in grid]
    for row, cells in zip(table, grid, strict=True):
        row.extend(cells)
    if has_blocks:  # a Markdown row is one line, so each cell is labelled instead
        del table[0]
        for cells in grid[1:]:
            for cell, name in zip(cells, names, strict=True):
                cell.text = f"{name}: {cell.text or ''}" if name else cell.text
        _convert_to_blocks(table)


def _convert_to_blocks(table: Any) -> None:
    elements = table.iter("caption", "thead", "tbody", "tfoot", "tr", "th", "td")
    for element in [e for e in elements if next(e.iterancestors("table")) is table]:
        element.tag = "div"
    table.tag = "div"


def _count_characters(element: Any) -> int:
    return len(get_text(element).replace(" ", ""))


def _expand_merged_cells(rows: list[Any]) -> list[list[Any]]:
    """Return a rectangular grid in which a merged cell is repeated wherever it spans."""
    grid: list[dict[int, Any]] = [{} for _ in rows]
    for row_index, row in enumerate(rows):
        column = 0
        for cell in row.xpath("td | th"):
            while column in grid[row_index]:
                column += 1
            column_span = min(_get_span(cell, "colspan"), MAX_COLUMN_SPAN)
            for cells in grid[row_index : row_index + _get_span(cell, "rowspan")]:
                cells.update({column + offset: deepcopy(cell) for offset in range(column_span)})
    width = max(max(cells, default=0) for cells in grid) + 1
    return [[cells.get(i, rows[0].makeelement("td")) for i in range(width)] for cells in grid]


def _get_span(cell: Any, attribute: str) -> int:
    value = cell.get(attribute, "").strip()
    return max(1, int(value)) if value.isdecimal() else 1
