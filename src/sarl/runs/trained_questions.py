"""The questions that a model was trained on, as hashes of their normalized text."""

from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from sarl.data.scoring import normalize_tokens
from sarl.data.types import append_history
from sarl.runs.model_source import ModelSource
from sarl.utils.manifest import read_manifest, write_manifest
from sarl.utils.seeds import derive_seed

KEYS_FILE, KEYS_FORMAT = "trained_questions.json", 1


def get_question_key(prompt_text: str) -> int:
    """Return a hash that ignores case, punctuation and articles. Validation splits depend on it."""
    return derive_seed(*normalize_tokens(prompt_text))


def read_trained_question_keys(source: ModelSource) -> set[int]:
    """Return the keys of the questions that `source`, or a model it started from, trained on."""
    keys = read_question_keys(source.run.path if source.run else Path(source.weights))
    if source.run:
        records = takewhile(lambda row: row["step"] <= source.step, source.run.stream("episodes"))
        texts = {append_history(row.get("history", ()), row["question"]) for row in records}
        steps = takewhile(lambda row: row["step"] <= source.step, source.run.stream("teacher"))
        texts.update(text for row in steps for text in row["questions"])
        keys.update(map(get_question_key, texts))
    return keys


def read_question_keys(directory: Path) -> set[int]:
    """Return what `write_question_keys` recorded in `directory`, if anything."""
    path = directory / KEYS_FILE
    return set(read_manifest(path, KEYS_FORMAT)["keys"] if path.is_file() else ())


def write_question_keys(directory: Path, keys: Iterable[int]) -> None:
    """Record `keys` in a warm-up's output, or in a run whose initial model trained on them."""
    write_manifest(directory / KEYS_FILE, KEYS_FORMAT, {"keys": sorted(keys)})
