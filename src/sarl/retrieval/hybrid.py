"""Hybrid ranking: reciprocal rank fusion of BM25 and dense results."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from sarl.data.types import Passage
from sarl.retrieval.bm25 import Bm25Ranker
from sarl.retrieval.dense import DenseRanker
from sarl.retrieval.local_index import LocalIndex
from sarl.retrieval.retriever import Retriever

RANK_OFFSET = 60
FUSION_DEPTH = 50


def fuse_rankings(rankings: Iterable[list[Passage]]) -> list[Passage]:
    """Order passages by the sum of 1 / (RANK_OFFSET + rank) over the rankings that have them."""
    scores, passages = defaultdict[str, float](float), {}
    for ranking in rankings:
        for rank, passage in enumerate(ranking, 1):
            scores[passage.id] += 1 / (RANK_OFFSET + rank)
            passages[passage.id] = passage
    top_ids = sorted(scores, key=scores.__getitem__, reverse=True)
    return [replace(passages[passage_id], score=scores[passage_id]) for passage_id in top_ids]


class ReciprocalRankFusion:
    def __init__(self, *rankers: Retriever) -> None:
        self._rankers = rankers

    def search(self, query: str, top_k: int) -> list[Passage]:
        depth = max(top_k, FUSION_DEPTH)
        return fuse_rankings(ranker.search(query, depth) for ranker in self._rankers)[:top_k]


class HybridIndex(LocalIndex):
    kind = "hybrid"

    def create_ranker(self) -> Retriever:
        dense_ranker = DenseRanker(self.directory, self.store)
        return ReciprocalRankFusion(Bm25Ranker(self.store), dense_ranker)
