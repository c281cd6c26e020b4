"""Citation and abstention metrics, for methods that choose their citations and may abstain."""

from typing import Any

from sarl.agent.episode import Episode
from sarl.data.scoring import cover_exact_match, is_evidence
from sarl.data.types import Question

GROUNDING_METRICS = ("cited_correct", "citation_precision", "abstention", "false_abstention")


def compute_grounding_metrics(question: Question, episode: Episode) -> dict[str, Any]:
    """Return the metrics by name. One that does not apply is None, and is left out of means."""
    metrics: dict[str, Any] = dict.fromkeys(GROUNDING_METRICS)
    if not episode.is_grounded:
        return metrics
    metrics["abstention" if question.unanswerable else "false_abstention"] = episode.abstained
    is_supporting = [is_evidence(passage, question) for passage in episode.citations]
    if is_supporting and (question.answers or question.gold_ids or question.unanswerable):
        metrics["citation_precision"] = sum(is_supporting) / len(is_supporting)
    if question.answers:
        is_correct = cover_exact_match(episode.plain_answer, question.answers)
        metrics["cited_correct"] = bool(is_correct) and any(is_supporting)
    return metrics
