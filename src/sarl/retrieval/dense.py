"""Dense ranking: nearest neighbours of the query's embedding."""

from functools import lru_cache

from sarl.data.types import Passage
from sarl.retrieval.directory import IndexDirectory
from sarl.retrieval.encoder import Encoder, load_model
from sarl.retrieval.local_index import LocalIndex
from sarl.retrieval.retriever import Retriever
from sarl.retrieval.store import PassageStore
from sarl.retrieval.vectors import read_vectors
from sarl.utils.errors import SarlError

QUERY_CACHE_SIZE = 1024


class DenseRanker:
    def __init__(self, directory: IndexDirectory, store: PassageStore) -> None:
        if "encoder" not in directory.manifest:
            raise SarlError(f"{directory.path} has no vectors; build it with --encoder")
        self._store, self._encoder = store, load_model(Encoder, directory.manifest["encoder"])
        vectors_path = directory.data_directory / directory.manifest["vectors"]
        self._vectors = read_vectors(vectors_path, len(store), self._encoder)
        # The episodes of a group often repeat a query.
        self._find_nearest_cached = lru_cache(QUERY_CACHE_SIZE)(self._find_nearest)

    def search(self, query: str, top_k: int) -> list[Passage]:
        if not query.strip():
            return []
        return list(self._find_nearest_cached(query, min(top_k, len(self._store))))

    def _find_nearest(self, query: str, top_k: int) -> list[Passage]:
        [scores], [row_indices] = self._vectors.search(self._encoder.encode_query(query), top_k)
        return [
            self._store.get_passage(int(row_index), float(score))
            for score, row_index in zip(scores, row_indices, strict=True)
            if row_index >= 0
        ]


class DenseIndex(LocalIndex):
    kind = "dense"

    def create_ranker(self) -> Retriever:
        return DenseRanker(self.directory, self.store)
