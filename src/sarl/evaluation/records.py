"""Episodes as JSON records, and the means over such records."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from sarl.agent.episode import Assessment, Episode, Turn
from sarl.data.scoring import SCORES
from sarl.data.types import Question
from sarl.evaluation.awareness import compute_evidence_metrics
from sarl.evaluation.grounding import GROUNDING_METRICS, compute_grounding_metrics
from sarl.utils.errors import RemoteCallError

Record = dict[str, Any]
BEHAVIOR_METRICS = (
    *("searches", "unique_queries", "recall", "premature", "unsupported", "over_search"),
    *("trimmed_passages", "sampled_tokens", "tokens"),
)
QUESTION_OVERFLOW_ERROR = "the question leaves no room in the context for a first turn"
# If the first turn was cut after this many tokens, the model's output filled the context.
MIN_FIRST_TURN_TOKENS = 32


def build_episode_record(question: Question, episode: Episode) -> Record:
    return {
        **question.dump_fields(),
        "answer": episode.answer,
        "ending": episode.ending,
        "finish_reason": episode.finish_reason,
        "error": episode.error,
        **_score_episode(question, episode),
        "abstained": episode.abstained,
        "confidence": episode.confidence,
        **compute_grounding_metrics(question, episode),
        "searches": len(episode.searches),
        **compute_evidence_metrics(question, episode),
        "trimmed_passages": sum(turn.trimmed for turn in episode.turns),
        **count_tokens(episode),
        "turns": [asdict(turn) for turn in episode.turns],
        "assessments": [
            {name: value for name, value in vars(assessment).items() if name != "spans"}
            for assessment in episode.assessments
        ],
    }


def restore_episode(question: Question, record: Record) -> Episode:
    """Rebuild the episode of `record`. Token spans are not saved, so it has none."""
    return Episode(
        question.prompt_text,
        turns=[Turn.from_record(turn) for turn in record["turns"]],
        assessments=[Assessment(**assessment) for assessment in record["assessments"]],
        ending=record["ending"],
    )


def _score_episode(question: Question, episode: Episode) -> Record:
    """As in SQuAD 2.0, an unanswerable question scores 1 for an abstention, and otherwise 0."""
    if question.unanswerable:
        return dict.fromkeys(SCORES, float(episode.abstained))
    return score_answer(episode.plain_answer, question.answers)


def score_answer(answer: str, golds: Sequence[str]) -> Record:
    """Return every built-in score of `answer`. Each is None if there are no `golds`."""
    return {name: score(answer, golds) if golds else None for name, score in SCORES.items()}


def mark_question_overflow(record: Record, first_turn_tokens: int | None = None) -> Record:
    """Return `record`, with an error and no scores if its question alone filled the context.

    `first_turn_tokens` is the space that the prompt and the question left, if that is known.
    """
    if record["ending"] != "context" or record["answer"]:
        return record
    if not record["turns"]:
        first_turn_tokens = record["sampled_tokens"]
    if first_turn_tokens is None or first_turn_tokens >= MIN_FIRST_TURN_TOKENS:
        return record
    return record | dict.fromkeys(SCORES) | {"error": QUESTION_OVERFLOW_ERROR}


def is_question_overflow(record: Record) -> bool:
    return bool(record["error"] == QUESTION_OVERFLOW_ERROR)


def get_retryable_error(record: Record) -> str:
    """Return the error of a failed call, or "". A retry cannot fix a question overflow."""
    return "" if is_question_overflow(record) else str(record["error"])


def count_tokens(episode: Episode) -> Record:
    """Return `sampled_tokens` and `tokens`, from an endpoint's reported usage if there is any."""
    contexts = (spans for spans in episode.sequences if any(s.source == "model" for s in spans))
    unique_spans = {span for spans in contexts for span in spans}
    sampled_spans = [span for span in unique_spans if span.source == "model"]
    if usages := [span.usage for span in sampled_spans if span.usage]:
        return {
            "sampled_tokens": sum(completion_tokens for _, completion_tokens in usages),
            "tokens": sum(map(sum, usages)),
        }
    return {
        "sampled_tokens": sum(len(span.tokens) for span in sampled_spans),
        "tokens": sum(len(span.tokens) for span in unique_spans),
    }


def summarize(records: Sequence[Record]) -> Record:
    """Return the mean of each metric. Records with an error are counted and never scored."""
    scored = [record for record in records if not record["error"]]
    return {
        "n": len(scored),
        **{name: mean(record[name] for record in scored) for name in (*SCORES, *BEHAVIOR_METRICS)},
        **{name: mean(record.get(name) for record in scored) for name in GROUNDING_METRICS},
        "answered": mean(bool(record["answer"]) for record in scored),
        "assessments": mean(len(record["assessments"]) for record in scored),
        "failed": sum(bool(get_retryable_error(record)) for record in records),
    }


def require_majority(errors: Sequence[str], unit: str = "episodes") -> None:
    """Raise `RemoteCallError` if at least half of `errors`, one for each `unit`, are non-empty."""
    failures = [error for error in errors if error]
    if failures and 2 * len(failures) >= len(errors):
        raise RemoteCallError(f"{len(failures)} of {len(errors)} {unit} failed: {failures[0]}")


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are none."""
    present_values = [value for value in values if value is not None]
    return fmean(present_values) if present_values else None
