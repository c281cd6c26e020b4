"""The passage store: a tantivy index of an index's passages and their search terms."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tantivy

from sarl.data.documents import remove_page_number
from sarl.data.types import Link, LinkedPassage, Passage
from sarl.retrieval.terms import create_analyzer, expand_terms
from sarl.utils.errors import SarlError
from sarl.utils.progress import create_progress_bar

STORE_DIRECTORY = "bm25"
MAX_LOOKUP_PASSAGES = 10_000
WRITER_HEAP_BYTES = 256_000_000


class PassageStore:
    def __init__(self, data_directory: Path) -> None:
        try:
            index = tantivy.Index.open(str(data_directory / STORE_DIRECTORY))
        except ValueError as error:
            raise SarlError(f"{data_directory}: the index cannot be opened ({error})") from None
        self.schema, self._searcher = index.schema, index.searcher()

    def __len__(self) -> int:
        return self._searcher.num_docs

    def get_passage(self, row_index: int, score: float = 0.0) -> Passage:
        """Return the passage at `row_index` in corpus order."""
        [(_, address)] = self._find_rows("row", row_index)
        return self._load_passage(address, score)

    def get_linked_passage(self, row_index: int) -> LinkedPassage:
        """Like `get_passage`, with the passage's links."""
        [(_, address)] = self._find_rows("row", row_index)
        passage_id, title, text, url, *rest = self._load_record(address)
        links = tuple(Link(*fields) for fields in rest[1:])
        return LinkedPassage(passage_id, title, text, url, anchor="".join(rest[:1]), links=links)

    def find_row_index(self, passage: Passage) -> int | None:
        """Return the position of the passage with the id, title and text of `passage`."""
        for row_index, address in self._find_rows("id", passage.id):
            stored = self._load_passage(address, 0.0)
            if (stored.id, stored.title, stored.text) == (passage.id, passage.title, passage.text):
                return row_index
        return None

    def find_window(self, passage: Passage) -> list[Passage]:
        """Return `passage` between its neighbours in corpus order that have its page and title."""
        if (row_index := self.find_row_index(passage)) is None:
            return [passage]
        window = map(self.get_passage, range(max(0, row_index - 1), min(len(self), row_index + 2)))
        return [p for p in window if (p.page, p.title) == (passage.page, passage.title)]

    def has_page(self, name: str) -> bool:
        return self._searcher.doc_freq("page", name) > 0

    def find_by_field(self, field: str, value: str) -> list[Passage]:
        """Return the passages whose "id" or "page" field has `value`, in corpus order.

        Besides a passage's id, "id" holds its row's id, and its id without a PDF's page number.
        """
        return [self._load_passage(address, 0.0) for _, address in self._find_rows(field, value)]

    def run_query(self, query: tantivy.Query, top_k: int) -> list[Passage]:
        """Return the `top_k` passages with the highest BM25 scores."""
        result = self._searcher.search(query, min(top_k, len(self)), count=False)
        return [self._load_passage(address, score) for score, address in result.hits]

    def _find_rows(self, field: str, value: str | int) -> list[tuple[int, tantivy.DocAddress]]:
        query = tantivy.Query.term_query(self.schema, field, value, "basic")
        # tantivy allocates for the limit, so it is no larger than the number of matches.
        limit = min(max(1, self._searcher.doc_freq(field, value)), MAX_LOOKUP_PASSAGES)
        result = self._searcher.search(
            query, limit, count=False, order_by_field="row", order=tantivy.Order.Asc
        )
        return result.hits

    def _load_passage(self, address: tantivy.DocAddress, score: float) -> Passage:
        passage_id, title, text, url, *rest = self._load_record(address)
        return Passage(passage_id, title, text, url, score, *rest[:1])

    def _load_record(self, address: tantivy.DocAddress) -> Any:
        """Return the id, title, text and url, and for a document's chunk its anchor and links."""
        return json.loads(self._searcher.doc(address)["passage"][0])


def write_store(passages: Iterable[Passage], data_directory: Path) -> str:
    """Write a store and return the fingerprint of its passages. Raise `OSError` if it fails."""
    (path := data_directory / STORE_DIRECTORY).mkdir()
    digest, encode_json = hashlib.sha256(), json.JSONEncoder(ensure_ascii=False).encode
    try:
        index = tantivy.Index(_build_schema(), str(path))
        index.register_tokenizer("english", create_analyzer())
        index.config_reader("manual")
        # One thread keeps the corpus order, which breaks ties between equal scores.
        with index.writer(heap_size=WRITER_HEAP_BYTES, num_threads=1) as writer:
            progress = create_progress_bar("indexing", "passages", items=passages)
            for row_index, passage in enumerate(progress):
                fields: list[object] = [passage.id, passage.title, passage.text, passage.url]
                if isinstance(passage, LinkedPassage):
                    fields += [passage.anchor, *passage.links]
                record = encode_json(fields).encode()
                writer.add_document(_create_document(passage, row_index, record))
                digest.update(record)
    except ValueError as error:  # tantivy's type for an I/O error
        raise OSError(str(error)) from error
    return digest.hexdigest()


def _build_schema() -> tantivy.Schema:
    builder = tantivy.SchemaBuilder()
    for name in ("title", "body"):
        builder.add_text_field(name, tokenizer_name="english", index_option="freq")
    for name in ("id", "page"):
        builder.add_text_field(name, tokenizer_name="raw", index_option="basic")
    builder.add_integer_field("row", indexed=True, fast=True)
    builder.add_bytes_field("passage", stored=True)
    return builder.build()


def _create_document(passage: Passage, row_index: int, record: bytes) -> tantivy.Document:
    title, document = expand_terms(passage.title), tantivy.Document()
    document.add_text("title", title)
    document.add_text("body", f"{title} {expand_terms(passage.text)}")
    for lookup_id in dict.fromkeys((passage.id, passage.row_id, remove_page_number(passage.id))):
        document.add_text("id", lookup_id)
    document.add_text("page", passage.page)
    document.add_integer("row", row_index)
    document.add_bytes("passage", record)
    return document
