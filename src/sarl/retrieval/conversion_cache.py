"""Reuse the passages of unchanged documents from the previous version of an index."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from sarl.data.documents import ConvertedDocument
from sarl.data.types import Passage
from sarl.retrieval.store import PassageStore
from sarl.utils.errors import SarlError

DOCUMENTS_FILE = "documents.json"
# Numbers a repeat within the whole corpus, so each build assigns it again.
_REPEAT_SUFFIX = re.compile(r"(?<=[0-9a-f]{16})-\d+$")


class StoredConversions:
    """Records the rows that each document has in a store, by a key that covers its content."""

    def __init__(self, previous_data_directory: Path | None) -> None:
        self.converted_count = self.reused_count = self._row_count = 0
        # Each entry is (first row index, row count, warning).
        self._entries: dict[str, tuple[int, int, str]] = {}
        self._previous_entries: dict[str, tuple[int, int, str]] = {}
        if previous_data_directory and (path := previous_data_directory / DOCUMENTS_FILE).exists():
            self._previous_store = PassageStore(previous_data_directory)
            try:
                self._previous_entries = json.loads(path.read_bytes())
            except ValueError:
                raise SarlError(f"{path} is damaged; rebuild the index with --replace") from None

    def get_or_convert(
        self, key: str, convert: Callable[[], ConvertedDocument]
    ) -> ConvertedDocument:
        if key in self._previous_entries:
            start, row_count, warning = self._previous_entries[key]
            stored = map(self._previous_store.get_linked_passage, range(start, start + row_count))
            passages: list[Passage] = [replace(p, id=_REPEAT_SUFFIX.sub("", p.id)) for p in stored]
            document = ConvertedDocument(passages, warning)
            self.reused_count += 1
        else:
            document = convert()
            self.converted_count += 1
        self._entries[key] = self._row_count, len(document.passages), document.warning
        return document

    def count_rows(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        """Yield `passages`, which must be all that the store receives, and be read lazily."""
        for passage in passages:
            self._row_count += 1
            yield passage

    def is_all_documents(self) -> bool:
        return self._row_count == sum(row_count for _, row_count, _ in self._entries.values())

    def save(self, data_directory: Path) -> None:
        if self._entries:
            (data_directory / DOCUMENTS_FILE).write_text(json.dumps(self._entries))
