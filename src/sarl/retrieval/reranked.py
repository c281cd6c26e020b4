"""Reranking: a cross-encoder reads the query with each of a first stage's best passages."""

from dataclasses import replace
from functools import lru_cache

from sarl.data.types import Passage
from sarl.retrieval.bm25 import Bm25Ranker
from sarl.retrieval.dense import QUERY_CACHE_SIZE, DenseRanker
from sarl.retrieval.encoder import CrossEncoder, load_model
from sarl.retrieval.hybrid import ReciprocalRankFusion, fuse_rankings
from sarl.retrieval.local_index import LocalIndex
from sarl.retrieval.retriever import Retriever

RERANK_DEPTH = 30


class Reranker:
    def __init__(self, first_stage: Retriever, model: CrossEncoder) -> None:
        self._first_stage, self._model = first_stage, model
        self._rerank_cached = lru_cache(QUERY_CACHE_SIZE)(self._rerank)

    def search(self, query: str, top_k: int) -> list[Passage]:
        """Return the reranked passages, then the first stage's next ones with a score of 0."""
        passages = self._rerank_cached(query)
        if top_k <= RERANK_DEPTH:
            return passages[:top_k]
        ids = {passage.id for passage in passages}
        rest = (replace(p, score=0.0) for p in self._first_stage.search(query, top_k))
        return [*passages, *(passage for passage in rest if passage.id not in ids)][:top_k]

    def _rerank(self, query: str) -> list[Passage]:
        candidates = self._first_stage.search(query, RERANK_DEPTH)
        scores = self._model.score_passages(query, [p.titled_text for p in candidates])
        order = sorted(range(len(candidates)), key=scores.__getitem__, reverse=True)
        # On a manual, the fusion of both rankings puts an answer first more often than either.
        return fuse_rankings([[candidates[index] for index in order], candidates])


class RerankedIndex(LocalIndex):
    """Hybrid search, or BM25 if the index has no vectors, followed by the index's reranker."""

    kind = "reranked"

    def create_ranker(self) -> Retriever:
        manifest, first_stage = self.directory.manifest, Bm25Ranker(self.store)
        model = load_model(CrossEncoder, manifest["reranker"])
        if "encoder" not in manifest:
            return Reranker(first_stage, model)
        dense_ranker = DenseRanker(self.directory, self.store)
        return Reranker(ReciprocalRankFusion(first_stage, dense_ranker), model)
