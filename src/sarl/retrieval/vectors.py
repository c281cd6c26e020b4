"""FAISS files with one vector per passage: exact for a small corpus, IVF for a large one."""

import math
import tempfile
from collections.abc import Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from sarl.data.types import Passage
from sarl.retrieval.encoder import Encoder, Vectors
from sarl.retrieval.store import PassageStore
from sarl.utils.errors import SarlError
from sarl.utils.imports import import_extra
from sarl.utils.logging import logger
from sarl.utils.progress import create_progress_bar

MAX_EXACT_PASSAGES = 200_000
BATCH_SIZE = 512
TRAINING_POINTS_PER_CLUSTER = 40
PROBED_CLUSTER_FRACTION = 1 / 16
# An HNSW file stores FAISS's default of 16 unless its author changed it, which misses neighbours.
MIN_HNSW_EF_SEARCH = 128
# Allows for bf16 and for quantized vectors.
MIN_REUSE_SIMILARITY = 0.995


def read_vectors(path: Path, passage_count: int, encoder: Encoder) -> Any:
    """Return the FAISS index in `path`, memory-mapped: the usual Wikipedia file has 64 GB."""
    faiss = import_extra("faiss", "dense")
    index = _read_faiss_file(path, faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)
    if index.ntotal != passage_count:
        raise SarlError(
            f"{path} has {index.ntotal} vectors, but the corpus has {passage_count} passages"
        )
    if index.d != (dimension := encoder.encode_query("").shape[1]):
        raise SarlError(f"{path} has dimension {index.d}, but {encoder.name} has {dimension}")
    if isinstance(index, faiss.IndexHNSW):
        index.hnsw.efSearch = max(index.hnsw.efSearch, MIN_HNSW_EF_SEARCH)
    return index


def _read_faiss_file(path: Path, flags: int) -> Any:
    try:
        return import_extra("faiss", "dense").read_index(str(path), flags)
    except RuntimeError:
        cause = "not a FAISS index, or a damaged one" if path.exists() else "no such file"
        raise SarlError(f"{path}: {cause}") from None


class StoredVectors:
    """The vectors of the previous version of an index, which `write_vectors` reuses."""

    def __init__(self, path: Path, store: PassageStore) -> None:
        self._faiss = import_extra("faiss", "dense")
        self._index, self._store = _read_faiss_file(path, 0), store
        if isinstance(self._index, self._faiss.IndexIVF):
            self._index.make_direct_map()

    def matches_encoder(self, encoder: Encoder) -> bool:
        """Return whether `encoder` still gives these vectors: its weights may have changed."""
        [actual] = encoder.encode_passages([self._store.get_passage(0).titled_text])
        expected = self._index.reconstruct(0)
        return bool(actual.shape == expected.shape and actual @ expected > MIN_REUSE_SIMILARITY)

    def find_vector(self, passage: Passage) -> Vectors | None:
        row_index = self._store.find_row_index(passage)
        return None if row_index is None else self._index.reconstruct(row_index)

    def take_trained_index(self, passage_count: int) -> Any:
        """Return the emptied IVF index if it suits `passage_count` vectors, else None.

        Keeping its quantizer saves training, and adds no more rounding error to a reused vector.
        """
        if not isinstance(self._index, self._faiss.IndexIVF) or not (
            self._index.nlist / 2 <= _choose_cluster_count(passage_count) <= self._index.nlist * 2
        ):
            return None
        self._index.make_direct_map(False)
        self._index.reset()
        return self._index


def write_vectors(
    passages: Iterable[Passage],
    passage_count: int,
    encoder: Encoder,
    path: Path,
    previous: StoredVectors | None = None,
) -> None:
    """Write a FAISS index of `passages`, and encode those that `previous` lacks.

    Raises:
        OSError: If a write fails.
    """
    faiss = import_extra("faiss", "dense")
    with tempfile.TemporaryFile(dir=path.parent) as scratch_file:
        # Plain writes, because a full disk under a writable memory map raises SIGBUS.
        with create_progress_bar("encoding", "passages", passage_count) as progress:
            for batch in batched(passages, BATCH_SIZE):
                scratch_file.write(_encode_batch(batch, encoder, previous).tobytes())
                progress.update(len(batch))
        scratch_file.flush()
        vectors = np.memmap(scratch_file, np.float32, "r").reshape(passage_count, -1)
        index = _create_faiss_index(faiss, vectors, previous)
        starts = range(0, passage_count, BATCH_SIZE)
        for start in create_progress_bar("storing", "batches", len(starts), starts):
            index.add(vectors[start : start + BATCH_SIZE])
    # Through a Python file, because FAISS's own writer ignores an error in its last flush.
    with path.open("wb") as file:
        faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))


def _encode_batch(
    passages: Sequence[Passage], encoder: Encoder, previous: StoredVectors | None
) -> Vectors:
    found = [previous.find_vector(passage) if previous else None for passage in passages]
    texts = [p.titled_text for p, vector in zip(passages, found, strict=True) if vector is None]
    encoded = iter(encoder.encode_passages(texts) if texts else ())
    return np.array([next(encoded) if vector is None else vector for vector in found], np.float32)


def _choose_cluster_count(passage_count: int) -> int:
    return round(2 * math.sqrt(passage_count))


def _create_faiss_index(faiss: Any, vectors: Vectors, previous: StoredVectors | None) -> Any:
    """Return an empty, trained index for `vectors` of shape (passage_count, dimension)."""
    passage_count, dimension = vectors.shape
    if passage_count <= MAX_EXACT_PASSAGES:
        return faiss.IndexFlatIP(dimension)
    if previous and (trained_index := previous.take_trained_index(passage_count)):
        return trained_index
    cluster_count = _choose_cluster_count(passage_count)
    logger.info(f"Clustering the vectors into {cluster_count} lists")
    index = faiss.index_factory(dimension, f"IVF{cluster_count},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.train(vectors[:: max(1, passage_count // (cluster_count * TRAINING_POINTS_PER_CLUSTER))])
    index.nprobe = math.ceil(cluster_count * PROBED_CLUSTER_FRACTION)
    return index
