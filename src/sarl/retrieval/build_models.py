"""Choose the encoder and the reranker of an index that is being built, and write its vectors."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from sarl.data.readers.files import require_file
from sarl.retrieval.default_models import DEFAULT_ENCODER, DEFAULT_RERANKER, is_english
from sarl.retrieval.directory import StagedIndex
from sarl.retrieval.store import PassageStore
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger

if TYPE_CHECKING:
    from sarl.retrieval.encoder import CrossEncoder, Encoder

VECTORS_FILE = "vectors.faiss"


class ModelBuilder:
    """Loads the models at once, so that a wrong name fails before the corpus is read.

    The arguments are those of `build_index`.
    """

    def __init__(
        self,
        staged: StagedIndex,
        encoder: str | None,
        vectors: str | os.PathLike[str] | None,
        reranker: str | None,
    ) -> None:
        self._staged, self._stored = staged, staged.previous.manifest if staged.previous else {}
        self._keeps_vectors_file = False
        if reranker is None and encoder != "":
            reranker = self._stored.get("reranker")
        if encoder is None and (encoder := self._stored.get("encoder")):
            logger.info(f'Keeping the encoder {encoder}; --encoder "" drops the vectors')
            if not vectors and self._stored["vectors"] != VECTORS_FILE:
                self._keeps_vectors_file, vectors = True, self._stored["vectors"]
        self.vectors_path = self._resolve_vectors_path(Path(vectors), encoder) if vectors else None
        self._reranker_name = reranker
        self._encoder: Encoder | None = None
        self._reranker: CrossEncoder | None = None
        self._load_models(encoder, reranker)

    def use_defaults(self) -> None:
        """Load the default models, if they suit the language of the staged store."""
        if not is_english(PassageStore(self._staged.data_directory)):
            logger.info("The text does not look English: BM25 only, unless --encoder is given")
            return
        logger.info(f'Encoding with {DEFAULT_ENCODER}; --encoder "" builds a BM25 index only')
        reranker = DEFAULT_RERANKER if self._reranker_name is None else None
        try:
            self._load_models(DEFAULT_ENCODER, reranker)
        except SarlError as error:
            raise SarlError(f'{error}; or pass --encoder "", which needs no model') from None

    def add_to_index(self, reuses_vectors: bool) -> None:
        """Record the models in the manifest. Check a ready-made file, or else encode the store."""
        manifest = self._staged.manifest
        if self._keeps_vectors_file and manifest["fingerprint"] != self._stored["fingerprint"]:
            raise SarlError(
                f"the corpus has changed since the index was built with the vectors "
                f"{self.vectors_path}; pass --vectors FILE with vectors of the new corpus, "
                '--encoder MODEL to encode it, or --encoder "" to drop the vectors'
            )
        if self._reranker:
            manifest["reranker"] = self._reranker.name
        if self._encoder:
            self._add_vectors(self._encoder, reuses_vectors)
            vectors = str(self.vectors_path or VECTORS_FILE)
            manifest.update(kind="hybrid", encoder=self._encoder.name, vectors=vectors)

    def _load_models(self, encoder: str | None, reranker: str | None) -> None:
        if encoder or reranker:
            from sarl.retrieval.encoder import CrossEncoder, Encoder, load_model  # imports torch

            self._encoder = load_model(Encoder, encoder) if encoder else self._encoder
            self._reranker = load_model(CrossEncoder, reranker) if reranker else self._reranker

    def _resolve_vectors_path(self, path: Path, encoder: str | None) -> Path:
        if not encoder:
            raise SarlError("--vectors needs --encoder, the model that made them")
        require_file(path)
        if (previous := self._staged.previous) and path.resolve().is_relative_to(
            previous.data_directory
        ):
            raise SarlError(
                f"--vectors {path} is in the data that --replace deletes; copy it out first"
            )
        return path.resolve()

    def _add_vectors(self, encoder: "Encoder", reuses_vectors: bool) -> None:
        from sarl.retrieval.vectors import StoredVectors, read_vectors, write_vectors

        store, stored_vectors = PassageStore(self._staged.data_directory), None
        if self.vectors_path:
            read_vectors(self.vectors_path, len(store), encoder)
            return
        previous = self._staged.previous
        if reuses_vectors and previous and self._stored.get("vectors") == VECTORS_FILE:
            directory = previous.data_directory
            stored_vectors = StoredVectors(directory / VECTORS_FILE, PassageStore(directory))
            if not stored_vectors.matches_encoder(encoder):
                logger.info("The encoder has changed, so every passage is encoded again")
                stored_vectors = None
        passages = map(store.get_passage, range(len(store)))
        path = self._staged.data_directory / VECTORS_FILE
        write_vectors(passages, len(store), encoder, path, stored_vectors)
