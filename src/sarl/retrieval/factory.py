"""Open a retriever from a directory, a URL or `module:Class`, and check questions against it."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from sarl.config.settings import RetrieverKind
from sarl.data.inline_passages import INLINE_ID_PREFIX
from sarl.data.types import Question
from sarl.retrieval.bm25 import Bm25Index
from sarl.retrieval.directory import IndexDirectory
from sarl.retrieval.gold_ids import find_gold_passage_ids
from sarl.retrieval.http import RemoteIndex
from sarl.retrieval.local_index import LocalIndex
from sarl.retrieval.retriever import Index, Retriever
from sarl.utils.errors import SarlError
from sarl.utils.imports import import_named
from sarl.utils.logging import logger


def open_index(index: Index, retriever: RetrieverKind = "auto", timeout: float = 30) -> Retriever:
    """Return the retriever that `index` names.

    Args:
        index: An index directory, a URL, `module:Class`, or a retriever, which is returned.
        retriever: How a directory is searched. "auto" uses its vectors and its reranker, if any.
        timeout: The timeout of a request to a URL, in seconds.
    """
    if isinstance(index, LocalIndex) and retriever not in ("auto", index.kind):
        index = index.path
    if not isinstance(index, str | os.PathLike):
        return index
    name = os.fspath(index)
    if Path(name).exists() or not re.fullmatch(r"https?://.*|[\w.]+:[\w.]+", name):
        return open_index_directory(name, retriever)
    if retriever != "auto":
        raise SarlError(f"--retriever {retriever} needs an index directory, got {name}")
    return RemoteIndex(name, timeout) if "://" in name else _import_retriever(name)


def open_index_directory(
    path: str | os.PathLike[str], retriever: RetrieverKind = "auto"
) -> LocalIndex:
    kind = IndexDirectory(path).default_kind if retriever == "auto" else retriever
    if kind == "bm25":
        return Bm25Index(path)
    from sarl.retrieval.dense import DenseIndex  # imports torch
    from sarl.retrieval.hybrid import HybridIndex
    from sarl.retrieval.reranked import RerankedIndex

    if kind == "reranked":
        return RerankedIndex(path)
    return DenseIndex(path) if kind == "dense" else HybridIndex(path)


def get_retriever_address(retriever: Retriever) -> str | None:
    """Return what reopens `retriever`. A user's class has None: opening a run imports nothing."""
    if isinstance(retriever, LocalIndex):
        return str(retriever.path)
    return retriever.url if isinstance(retriever, RemoteIndex) else None


def get_retriever_fingerprint(retriever: Retriever) -> str:
    """Return the retriever's `fingerprint` attribute, or else its class name."""
    return str(getattr(retriever, "fingerprint", type(retriever).__qualname__))


def resolve_gold_ids(
    questions: Sequence[Question], retriever: Retriever, *, strict: bool = True
) -> list[Question]:
    """Return `questions` with `gold_ids` that name the retriever's passages.

    Only a local index can be checked. A question whose gold passages cannot all be found loses
    its `gold_ids`, and so has no recall. That is never an error for a file's inline passages,
    since such a file is often used with another corpus.

    Raises:
        SarlError: If `strict` is set and a local index lacks any other gold id.
    """
    resolved, dropped_ids = [], []
    for question in questions:
        passage_ids = {g: _find_passage_ids(retriever, question, g) for g in question.gold_ids}
        missing_ids = [gold_id for gold_id, found_ids in passage_ids.items() if not found_ids]
        for gold_id in missing_ids:
            if strict and not gold_id.startswith(INLINE_ID_PREFIX):
                raise SarlError(
                    f"question {question.id} has the gold id {gold_id!r}, which is not in the "
                    f"index {get_retriever_address(retriever)}; correct or remove its gold_ids, "
                    "or use the index that it was written for"
                )
        dropped_ids += missing_ids[:1]
        gold_ids = dict.fromkeys(() if missing_ids else chain(*passage_ids.values()))
        resolved.append(replace(question, gold_ids=tuple(gold_ids)))
    if dropped_ids:
        logger.warning(
            f"the index lacks the gold passages of {len(dropped_ids)} questions (such as "
            f"{dropped_ids[0]!r}), so they have no recall"
        )
    return resolved


def _find_passage_ids(retriever: Retriever, question: Question, gold_id: str) -> list[str]:
    if isinstance(retriever, LocalIndex):
        return find_gold_passage_ids(retriever.store, question, gold_id)
    return [] if gold_id.startswith(INLINE_ID_PREFIX) else [gold_id]


def _import_retriever(name: str) -> Retriever:
    imported = import_named("index", name)
    retriever: Retriever = imported() if isinstance(imported, type) else imported
    if not callable(getattr(retriever, "search", None)):
        raise SarlError(f"index {name!r} has no method search(query, top_k)")
    return retriever
