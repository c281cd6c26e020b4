"""The sentence-transformers models: an encoder of texts, and a cross-encoder of pairs."""

import re
import threading
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import numpy.typing as npt
import torch

from sarl.utils.errors import SarlError
from sarl.utils.hardware import configure_allocator, has_bf16
from sarl.utils.imports import import_extra

Vectors = npt.NDArray[np.float32]
CPU_BATCH_SIZE = 16
GPU_BATCH_SIZE = 256


class _Model:
    def __init__(self, name: str, class_name: str, role: str) -> None:
        model_class = getattr(import_extra("sentence_transformers", "dense"), class_name)
        import_extra("transformers", "dense").logging.disable_progress_bar()
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        # A checkpoint's own dtype may be bf16, which is very slow on a CPU that lacks it.
        options = {"use_safetensors": True, "dtype": torch.float32}
        try:
            self._model = model_class(self.name, trust_remote_code=False, model_kwargs=options)
        except (OSError, ValueError) as error:
            raise SarlError(f"the {role} {name!r} cannot be loaded ({error})") from None
        configure_allocator()
        self._batch_size = GPU_BATCH_SIZE if self._model.device.type == "cuda" else CPU_BATCH_SIZE
        self._lock = threading.Lock()  # the tokenizer cannot be shared between threads


class Encoder(_Model):
    """Embeds texts as unit vectors."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "SentenceTransformer", "encoder")
        # e5 was trained with these prefixes, which its configuration omits.
        if re.search(r"(^|[\W_])e5[\W_]", Path(name).name) and not any(
            self._model.prompts.values()
        ):
            self._model.prompts = {"query": "query: ", "document": "passage: "}

    def encode_query(self, text: str) -> Vectors:
        """Return an array of shape (1, dimension)."""
        with self._lock:
            vectors: Vectors = self._model.encode_query([text], normalize_embeddings=True)
        return vectors

    def encode_passages(self, texts: list[str]) -> Vectors:
        """Return an array of shape (len(texts), dimension)."""
        device = self._model.device
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device)), self._lock:
            vectors: Vectors = self._model.encode_document(
                texts, batch_size=self._batch_size, normalize_embeddings=True
            )
        return vectors


class CrossEncoder(_Model):
    def __init__(self, name: str) -> None:
        super().__init__(name, "CrossEncoder", "reranker")

    def score_passages(self, query: str, texts: list[str]) -> list[float]:
        """Return a logit for the relevance of each text to `query`."""
        pairs = [(query, text) for text in texts]
        with self._lock:  # a sigmoid would round the best scores to ties
            logits = self._model.predict(
                pairs, batch_size=self._batch_size, activation_fn=torch.nn.Identity()
            )
        return [*map(float, logits)]


_loaded_models = WeakValueDictionary[tuple[object, ...], Any]()


def load_model[T: (Encoder, CrossEncoder)](model_class: type[T], name: str) -> T:
    """Load a model, or share the one that an open index has, unless its files have changed."""
    path = Path(name)
    files: list[Path] = sorted(path.rglob("*.safetensors")) if path.is_dir() else []
    key = model_class, path.resolve(), *(file.stat().st_mtime_ns for file in files)
    model: T = _loaded_models.get(key) or model_class(name)
    _loaded_models[key] = model
    return model
