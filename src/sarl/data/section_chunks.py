"""Split a section into chunks that each keep their context: a term, a table's header, a fence."""

import re
from collections.abc import Iterator
from itertools import groupby, zip_longest

from sarl.data.chunking import MIN_CHUNK_BYTES, pack_parts, split_text
from sarl.data.converters.sections import Block, CodeBlock, Section, Table, shorten_term


def split_section(section: Section, max_bytes: int) -> list[str]:
    """Return Markdown chunks of at most `max_bytes`. Each chunk of a definition has its term."""
    label = shorten_term(section.term)
    if not _fits(f"{label}:\n", max_bytes):
        label = ""
    blocks = section.blocks if label == section.term else [f"{section.term}:", *section.blocks]
    max_bytes -= len(f"{label}:\n".encode()) if label else 0
    parts = [part for block in blocks for part in _split_block(block, max_bytes)]
    # A part that ends with a colon introduces the next one.
    chunks = pack_parts(parts, "\n\n", max_bytes, lambda part: not part.endswith(":"))
    if not label:
        return chunks
    return [
        chunk
        if chunk.startswith(f"{section.term}:")
        else f"{label}:{'\n' if chunk.startswith(('```', '|', '- ')) else ' '}{chunk}"
        for chunk in chunks
    ]


def _fits(frame: str, max_bytes: int) -> bool:
    """Return whether a chunk has room for text beside `frame`, which every chunk repeats."""
    return max_bytes - len(frame.encode()) >= max(MIN_CHUNK_BYTES, max_bytes // 3)


def _split_block(block: Block, max_bytes: int) -> list[str]:
    if isinstance(block, CodeBlock):
        return _split_code(block, max_bytes)
    if isinstance(block, Table):
        return [*_split_table(block, max_bytes)]
    return split_text(block, max_bytes)


def _split_code(block: CodeBlock, max_bytes: int) -> list[str]:
    fence = max(re.findall("`{3,}", block.code), key=len, default="``") + "`"
    start, end = f"{fence}{block.language}\n", f"\n{fence}"
    if not _fits(start + end, max_bytes):
        return split_text(block.code, max_bytes)
    max_bytes -= len((start + end).encode())
    lines = [
        part
        for line in map(str.rstrip, block.code.split("\n"))
        for part in (split_text(line, max_bytes) if len(line.encode()) > max_bytes else [line])
    ]
    chunks = pack_parts(lines, "\n", max_bytes, lambda line: not line)
    return [start + chunk.strip("\n") + end for chunk in chunks if chunk.strip()]


def _split_table(table: Table, max_bytes: int) -> Iterator[str]:
    names = _split_cells(table.header)
    header = f"{table.header}\n|{' --- |' * len(names)}\n"
    row_bytes = max_bytes - len(header.encode())
    for is_short, rows in groupby(table.rows, lambda row: len(row.encode()) <= row_bytes):
        if is_short:
            yield from (header + chunk for chunk in pack_parts([*rows], "\n", row_bytes))
            continue
        # A row that is too long becomes a definition of its first cell, with named values.
        for row in rows:
            term, *values = (
                f"{name}: {cell}".removeprefix(": ") if cell else ""
                for name, cell in zip_longest(names, _split_cells(row), fillvalue="")
            )
            text = "; ".join(filter(None, values))
            yield from split_section(
                Section([text], term=term) if text else Section([term]), max_bytes
            )
    if not table.rows:
        yield from split_text(table.header, max_bytes)


def _split_cells(row: str) -> list[str]:
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]]
