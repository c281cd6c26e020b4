"""The encoder and the reranker that an index of documents gets by default."""

import re

from sarl.retrieval.store import PassageStore

DEFAULT_ENCODER = "ibm-granite/granite-embedding-30m-english"
DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SAMPLE_PASSAGES = 200
# These are about a tenth of the words of an English manual, and rare in other languages.
_ENGLISH_WORDS = {"the", "and", "with", "that", "this", "are", "you", "from", "which"}
MIN_ENGLISH_WORD_FRACTION = 0.04


def is_english(store: PassageStore) -> bool:
    """Return whether the passages are mostly English prose, which both default models need."""
    row_indices = range(0, len(store), max(1, len(store) // SAMPLE_PASSAGES))
    text = " ".join(store.get_passage(row_index).text for row_index in row_indices)
    words = re.findall(r"[a-z]+|[^\W\da-z_]{1,2}", text.lower())
    return sum(word in _ENGLISH_WORDS for word in words) > MIN_ENGLISH_WORD_FRACTION * len(words)
