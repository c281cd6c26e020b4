"""Passages from corpus files, hub datasets, question files that carry them, and documents."""

import posixpath
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from sarl.data import hub
from sarl.data.chunking import hash_content, split_text
from sarl.data.document_urls import DocumentUrls
from sarl.data.documents import CHUNK_BYTES, ConversionCache, is_document, read_documents
from sarl.data.inline_passages import flatten_squad_rows, parse_inline_passages
from sarl.data.memory_rows import (
    MemoryRows,
    RowSource,
    collect_source,
    get_source_name,
    read_source_rows,
)
from sarl.data.readers.files import require_file
from sarl.data.readers.rows import MergedCellText, Row, Schema
from sarl.data.source_names import choose_unique_names, list_path_suffixes
from sarl.data.types import CHUNK_ID_SEPARATOR, Passage
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger

PASSAGE_SCHEMA = Schema(
    {
        "text": ("text", "contents", "content", "passage", "body", "context"),
        "id": ("id", "docid", "doc_id", "wikipedia_id"),
        "title": ("title", "wikipedia_title"),
        "url": ("url",),
    },
    key="text",
)
# About 350 tokens of English, which fits the default `passage_tokens`.
ROW_CHUNK_BYTES = 1500


class _IdRegistry:
    """Counts passage ids in a temporary file, so that memory does not grow with the corpus."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, uses INT) WITHOUT ROWID")

    def add(self, passage_id: str) -> int:
        """Record a use of `passage_id`, and return its use count."""
        if self._database.execute("INSERT OR IGNORE INTO ids VALUES (?, 1)", [passage_id]).rowcount:
            return 1
        statement = "UPDATE ids SET uses = uses + 1 WHERE id = ? RETURNING uses"
        return int(self._database.execute(statement, [passage_id]).fetchone()[0])

    def make_unique(self, passage: Passage) -> Passage:
        """Return a passage with a generated id, numbered if the same content came before."""
        use_count = self.add(passage.id)
        return passage if use_count == 1 else replace(passage, id=f"{passage.id}-{use_count}")

    def close(self) -> None:
        self._database.close()


def read_passages(
    sources: RowSource,
    columns: Mapping[str, str] | None = None,
    chunk_bytes: int = CHUNK_BYTES,
    *,
    split_rows: bool = False,
    base_url: str = "",
    cache: ConversionCache | None = None,
) -> Iterator[Passage]:
    """Yield the passages of `sources`, with unique ids.

    Args:
        sources: Corpus files, hub addresses, documents, directories of them, or rows in memory.
        columns: Maps a field to the column that holds it.
        chunk_bytes: The maximum size of a document's chunk, in UTF-8 bytes.
        split_rows: Whether to drop empty rows and to chunk those over `ROW_CHUNK_BYTES` (or
            `chunk_bytes`, if larger). Otherwise each row gives exactly one passage.
        base_url: Where the documents are published: see `DocumentUrls`.
        cache: Supplies the passages of the documents that have not changed.
    """
    collected, schema = collect_source(sources, "corpus"), PASSAGE_SCHEMA.with_columns(columns)
    names = [] if isinstance(collected, MemoryRows) else collected
    for name in names:
        if not name.startswith(hub.ADDRESS_PREFIX) and not Path(name).is_dir():
            require_file(Path(name))
    paths = {name: Path(name).resolve() for name in names}
    urls = choose_unique_names({path: list(list_path_suffixes(path)) for path in paths.values()})
    with closing(_IdRegistry()) as ids:
        for source in [collected] if isinstance(collected, MemoryRows) else names:
            name = get_source_name(source)
            if name in paths and (Path(name).is_dir() or is_document(Path(name))):
                url = urls[paths[name]]
                root = url if Path(name).is_dir() else posixpath.dirname(url)
                documents = read_documents(
                    Path(name), chunk_bytes, DocumentUrls(root, base_url), cache
                )
                yield from map(ids.make_unique, documents)
            elif split_rows:
                max_bytes = max(chunk_bytes, ROW_CHUNK_BYTES)
                yield from _split_rows(name, _read_table(source, schema, ids), max_bytes, ids)
            else:
                yield from _read_table(source, schema, ids)


def parse_passage(row: Row, id_prefix: str = "") -> Passage:
    """Return the row's passage. A row without an id gets `id_prefix` and a content hash."""
    row.require_columns("text")
    title, value = row.get_text("title"), row.get("text")
    paragraphs = value if isinstance(value, list) else [value]  # a list in KILT
    text = "\n".join(filter(None, (row.convert_to_text("text", part) for part in paragraphs)))
    if row.find_column("text") == "contents":  # FlashRAG's: the title, a line break, the text
        first_line, line_break, body = text.partition("\n")
        first_line = first_line.strip()
        if len(first_line) > 1 and first_line[0] == first_line[-1] == '"':
            first_line = first_line[1:-1]
        if line_break and title in ("", first_line):
            title, text = first_line, body.strip()
    passage_id = row.get_id() or id_prefix + hash_content(title, text)
    return Passage(passage_id, title, text or title, row.get_text("url"))


def _read_table(source: str | MemoryRows, schema: Schema, ids: _IdRegistry) -> Iterator[Passage]:
    id_prefix = f"{Path(get_source_name(source)).name.partition('.')[0]}:"
    for row in flatten_squad_rows(read_source_rows(source, schema)):
        may_be_inline = not schema.mapped_fields and (
            row.find_column("text") in (None, "context") or "supporting_facts" in row.fields
        )
        if may_be_inline and (inline_passages := parse_inline_passages(row)):
            # Questions share passages, so repeats are dropped.
            yield from (passage for passage, _ in inline_passages if ids.add(passage.id) == 1)
            continue
        passage = parse_passage(row, id_prefix)
        if not row.get_id() or isinstance(row.get("id"), MergedCellText):
            yield ids.make_unique(passage)
        elif ids.add(passage.id) == 1:
            yield passage
        else:
            raise row.create_error(f"the id {passage.id!r} was used by an earlier passage")


def _split_rows(
    name: str, passages: Iterator[Passage], max_bytes: int, ids: _IdRegistry
) -> Iterator[Passage]:
    """Chunk each passage. Its first chunk keeps its id."""
    row_count = empty_count = 0
    for passage in passages:
        row_count += 1
        chunks = split_text(passage.text, max_bytes)
        if not chunks:
            empty_count += 1
            continue
        yield passage if len(chunks) == 1 else replace(passage, text=chunks[0])
        for chunk in chunks[1:]:
            chunk_id = f"{passage.id}{CHUNK_ID_SEPARATOR}{hash_content(chunk)}"
            yield ids.make_unique(replace(passage, id=chunk_id, text=chunk))
    if empty_count and empty_count == row_count:
        raise SarlError(f'{name}: "text" is empty in every row')
    if empty_count:
        logger.info(f"{name}: skipped {empty_count} of {row_count} rows with no title and no text")
