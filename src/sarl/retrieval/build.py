"""Build or update an index: the passage store with BM25, and vectors if there is an encoder."""

import os
import sqlite3
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sarl.data.corpora import read_passages
from sarl.data.document_urls import validate_base_url
from sarl.data.documents import CHUNK_BYTES
from sarl.data.memory_rows import MemoryRows, RowSource, collect_source
from sarl.retrieval.build_models import ModelBuilder
from sarl.retrieval.conversion_cache import StoredConversions
from sarl.retrieval.directory import StagedIndex, stage_index
from sarl.retrieval.factory import open_index_directory
from sarl.retrieval.local_index import LocalIndex
from sarl.retrieval.store import write_store
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger


def build_index(
    corpus: RowSource,
    out: str | os.PathLike[str],
    *,
    columns: Mapping[str, str] | None = None,
    chunk_bytes: int | None = None,
    encoder: str | None = None,
    vectors: str | os.PathLike[str] | None = None,
    reranker: str | None = None,
    base_url: str | None = None,
    replace: bool = False,
    update: bool = False,
) -> LocalIndex:
    """Build an index and return it, as `open_index` would.

    For `encoder`, `reranker` and `base_url`, None keeps the value of the index in `out`, and ""
    means none. A new index of English documents gets both models unless `encoder` is given.

    Args:
        corpus: Corpus files, hub addresses, documents, directories of documents, or rows.
        out: The index directory. It must be unused, unless `replace` or `update` is set.
        columns: Maps a passage field to the column that holds it.
        chunk_bytes: The maximum size of a chunk, in UTF-8 bytes. By default 500.
        encoder: A sentence-transformers model.
        vectors: A FAISS file made by `encoder`, with one vector per corpus row. It is not copied.
        reranker: A cross-encoder, which orders the best passages of each search.
        base_url: Where the documents are published, for each passage's `url`.
        replace: Whether to rebuild the index in `out`, which stays usable until then.
        update: Like `replace`, but convert and encode only what has changed, and keep the
            index's `columns` and `chunk_bytes` unless they are given.
    """
    if replace and update:
        raise SarlError("--replace and --update exclude each other")
    if base_url:
        validate_base_url(base_url)
    sources = collect_source(corpus, "corpus")
    try:
        with stage_index(Path(out), replace or update) as staged:
            given = {"columns": dict(columns or {}) or None, "chunk_bytes": chunk_bytes}
            options = _resolve_options(staged, given | {"base_url": base_url}, update)
            _record_sources(staged, sources, update)
            models = ModelBuilder(staged, encoder, vectors, reranker)
            previous = staged.previous if update else None
            conversions = StoredConversions(previous.data_directory if previous else None)
            passages = read_passages(
                sources, **options, split_rows=not models.vectors_path, cache=conversions
            )
            fingerprint = write_store(conversions.count_rows(passages), staged.data_directory)
            staged.manifest.update(fingerprint=fingerprint, kind="bm25", options=options)
            conversions.save(staged.data_directory)
            if previous and (count := conversions.converted_count + conversions.reused_count):
                logger.info(
                    f"{conversions.converted_count} of {count} documents are new or changed"
                )
            if conversions.is_all_documents() and encoder is None and not staged.previous:
                models.use_defaults()
            models.add_to_index(reuses_vectors=update)
    except (OSError, sqlite3.OperationalError) as error:
        raise SarlError(
            f"{out}: cannot write the index ({error}); check the permissions and the free space "
            "there and in the temporary directory"
        ) from None
    return open_index_directory(out)  # shares the models that `models` has loaded


def _resolve_options(staged: StagedIndex, given: dict[str, Any], update: bool) -> dict[str, Any]:
    """Return the options of `read_passages`: those given, else those stored, else the defaults."""
    stored = staged.previous.manifest.get("options", {}) if staged.previous else {}
    kept = {name: value for name, value in stored.items() if update or name == "base_url"}
    return {"chunk_bytes": CHUNK_BYTES} | kept | {n: v for n, v in given.items() if v is not None}


def _record_sources(staged: StagedIndex, sources: list[str] | MemoryRows, update: bool) -> None:
    """Store the sources' base names, and refuse an update that would drop a whole source."""
    names = [sources.name] if isinstance(sources, MemoryRows) else sources
    staged.manifest["sources"] = names = [Path(name).resolve().name for name in names]
    if not (update and staged.previous):
        return
    if "sources" not in staged.previous.manifest:
        raise SarlError(f"{staged.previous.path} predates --update; rebuild it once with --replace")
    if missing_names := Counter(staged.previous.manifest["sources"]) - Counter(names):
        raise SarlError(
            f"--update needs the whole corpus, and {staged.previous.path} was also built from "
            f"{', '.join(missing_names)}; to drop that, pass --replace"
        )
