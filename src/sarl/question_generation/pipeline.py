"""Generate questions from an index's passages, and split them into train and dev by document."""

import math
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from sarl.api.spec import AgentSpec
from sarl.data.logs import read_log, truncate_partial_line, write_jsonl
from sarl.data.types import Passage
from sarl.evaluation.records import Record, require_majority
from sarl.inference.factory import load_backend
from sarl.inference.text_generation import TextGenerator, generate_texts
from sarl.question_generation import output
from sarl.question_generation.generator import QuestionGenerator
from sarl.question_generation.steps import StepRunner, read_templates
from sarl.question_generation.validation import QuestionRejectedError
from sarl.retrieval.bm25 import Bm25Index
from sarl.retrieval.local_index import LocalIndex
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger
from sarl.utils.seeds import derive_seed

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
BATCH_SIZE = 32
MAX_ATTEMPTS_PER_QUESTION = 10
PathLike = str | os.PathLike[str]


def write_questions(
    index: PathLike | LocalIndex,
    out: PathLike,
    *,
    count: int = 500,
    model: PathLike = DEFAULT_MODEL,
    endpoint: str | None = None,
    two_hop_share: float = 0.5,
    unanswerable_share: float = 0.15,
    dev_share: float = 0.2,
    prompts: PathLike | None = None,
    seed: int = 0,
    **engine: Any,
) -> dict[Path, int]:
    """Generate up to `count` questions. An interrupted call resumes when it is repeated.

    Args:
        index: The index whose passages the questions are about.
        out: The JSONL file of training questions. Dev questions go to `STEM-dev.jsonl` beside it.
        count: The number of questions in both files together.
        model: The generating model, or its name at `endpoint`.
        endpoint: The URL of an OpenAI-compatible server.
        two_hop_share: The fraction of attempts that try a second hop.
        unanswerable_share: The fraction of one-hop questions to rewrite as unanswerable ones.
        dev_share: The fraction of documents that are held out.
        prompts: A TOML file that replaces some of the default prompt templates.
        seed: Determines the order of the passages.
        **engine: Engine settings, such as `device` and `precision`.

    Returns:
        The number of questions in each file that was written.
    """
    train_path = Path(out)
    dev_path = train_path.with_stem(f"{train_path.stem}-dev")
    shares = {
        "two_hop_share": two_hop_share,
        "unanswerable_share": unanswerable_share,
        "dev_share": dev_share,
    }
    _validate_arguments(train_path, count, shares)
    store = Bm25Index(index.path if isinstance(index, LocalIndex) else index)
    templates = read_templates(Path(prompts) if prompts else None)
    spec = AgentSpec(model, endpoint=endpoint, preset="none", method="closed-book", **engine)
    settings = spec.settings
    digest = derive_seed(store.fingerprint, settings.model, templates, shares, seed)
    log_path = train_path.with_name(f".{train_path.name}-{digest:x}.log")
    log_path.parent.mkdir(parents=True, exist_ok=True)
    truncate_partial_line(log_path)
    attempts = read_log(log_path)
    errors: list[str] = []

    def require_replaceable_outputs() -> None:
        for path in (train_path, dev_path):
            output.require_replaceable(path, attempts)

    def is_held_out(passage: Passage) -> bool:
        return random.Random(derive_seed(passage.page)).random() < dev_share

    async def generate_attempt(text_generator: TextGenerator, row: int) -> Record:
        passage, rng = store.get_passage(row), random.Random(derive_seed(seed, row))
        generator = QuestionGenerator(StepRunner(text_generator, templates), store, rng)
        is_dev, question = is_held_out(passage), None
        attempt: Record = {"row": row, "dev": is_dev}
        if tries_two_hop := rng.random() < two_hop_share:
            with _record_rejection(attempt, "linked_rejected"):
                question = await generator.generate_linked_two_hop(
                    passage, lambda other: is_held_out(other) == is_dev
                )
        if not question:
            with _record_rejection(attempt, "rejected"):
                question = await generator.generate_single_hop(passage)
            if question and rng.random() < unanswerable_share:
                with _record_rejection(attempt, "unanswerable_rejected"):
                    question = await generator.generate_unanswerable(question, passage)
            elif question and tries_two_hop:
                with _record_rejection(attempt, "titled_rejected"):
                    question = await generator.generate_titled_two_hop(question, passage)
        if question:
            question_row = replace(question, dataset=train_path.stem).to_row()
            attempt["question"] = {**question_row, **question.metadata}
        return attempt

    def save_attempt(_: int, attempt: Record | None, error: str) -> None:
        errors.append(error)
        if attempt:
            write_jsonl(log_path, [attempt], mode="a")
            attempts.append(attempt)

    require_replaceable_outputs()
    get_backend = cache(lambda: load_backend(settings.model, settings, spec.endpoint))
    rows = _sample_rows(len(store), min(len(store), count * MAX_ATTEMPTS_PER_QUESTION), seed)
    attempted_rows = {attempt["row"] for attempt in attempts}
    pending = [row for row in rows if row not in attempted_rows]
    while pending and (missing_count := count - len(output.deduplicate_questions(attempts))) > 0:
        batch_size = min(BATCH_SIZE, math.ceil(1.5 * missing_count))
        batch, pending = pending[:batch_size], pending[batch_size:]
        generate_texts(get_backend(), settings, batch, generate_attempt, save_attempt, "writing")
        require_majority(errors[-len(batch) :], "passages")
        question_count = len(output.deduplicate_questions(attempts))
        logger.info(f"{question_count} questions from {len(attempts)} passages")
    if failures := [error for error in errors if error]:
        logger.warning(f"Skipped {len(failures)} passages after a failed call: {failures[0]}")
    row_order = {row: position for position, row in enumerate(rows)}
    attempts.sort(key=lambda attempt: row_order.get(attempt["row"], math.inf))
    require_replaceable_outputs()
    counts = output.publish_questions(
        output.select_questions(attempts, count), train_path, dev_path
    )
    log_path.unlink()
    return counts


@contextmanager
def _record_rejection(attempt: Record, key: str) -> Iterator[None]:
    try:
        yield
    except QuestionRejectedError as reason:
        attempt[key] = str(reason)


def _validate_arguments(out: Path, count: int, shares: dict[str, float]) -> None:
    if count < 1:
        raise SarlError(f"count must be at least 1, got {count}")
    for name, share in shares.items():
        if not 0 <= share <= 1:
            raise SarlError(f"{name} must be in [0, 1], got {share}")
    if out.suffix.lower() != ".jsonl":
        raise SarlError(f"out must end with .jsonl, got {out}")


def _sample_rows(row_count: int, sample_size: int, seed: int) -> list[int]:
    """Return a prefix of a permutation of `range(row_count)` that depends only on `seed`."""
    rng, rows = random.Random(seed), dict[int, None]()
    while len(rows) < sample_size:
        rows[rng.randrange(row_count)] = None
    return list(rows)
