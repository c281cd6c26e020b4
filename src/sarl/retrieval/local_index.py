"""A local index: an index directory, its passage store, and a ranker over that store."""

import os
from abc import ABC, abstractmethod
from typing import ClassVar

from sarl.data.types import Link, Passage
from sarl.retrieval.directory import IndexDirectory
from sarl.retrieval.retriever import Retriever, validate_query
from sarl.retrieval.store import PassageStore


class LocalIndex(ABC):
    """Everything but the ranking, which each subclass composes in `create_ranker`."""

    kind: ClassVar[str]

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.directory = IndexDirectory(path)
        self.path, self.fingerprint = self.directory.path, self.directory.fingerprint
        self.store = PassageStore(self.directory.data_directory)
        self._ranker = self.create_ranker()

    @abstractmethod
    def create_ranker(self) -> Retriever:
        """Return the retriever over `self.store` that `search` delegates to."""

    def __len__(self) -> int:
        return len(self.store)

    def search(self, query: str, top_k: int = 3) -> list[Passage]:
        """Return the best `top_k` passages for a plain-text `query`, best first."""
        validate_query(query, top_k)
        # Encoding replaces lone surrogates, which native libraries reject.
        return self._ranker.search(query.encode(errors="replace").decode(), top_k)

    def get_passage(self, row_index: int) -> Passage:
        """Return the passage at `row_index` in corpus order."""
        return self.store.get_passage(row_index)

    def get_links(self, passage: Passage) -> list[Link]:
        """Return the hyperlinks in `passage` that point to another page of this index."""
        if (row_index := self.store.find_row_index(passage)) is None:
            return []
        links = self.store.get_linked_passage(row_index).links
        return [link for link in links if link.url != passage.url and self.store.has_page(link.url)]

    def add_neighbors(self, passages: list[Passage]) -> list[Passage]:
        """Surround each passage with the adjacent ones of its section, without repeats."""
        given = {passage.id: passage for passage in passages}
        windows = (p for passage in passages for p in self.store.find_window(passage))
        return [*{p.id: given.get(p.id, p) for p in windows}.values()]

    def page(self, name: str) -> list[Passage]:
        """Return the passages whose `page` is `name`, in corpus order."""
        return self.store.find_by_field("page", name)
