"""Search-state metrics: an episode's searches and answers against its gold passages."""

from itertools import accumulate
from operator import or_
from typing import Any

from sarl.agent.episode import Episode, count_distinct_queries
from sarl.data.scoring import exact_match
from sarl.data.types import Question


def compute_evidence_metrics(question: Question, episode: Episode) -> dict[str, Any]:
    """Return the metrics by name. One that does not apply is None, and is left out of means."""
    metrics: dict[str, Any] = {"unique_queries": count_distinct_queries(episode.turns)}
    metrics |= dict.fromkeys(("hops", "recall", "premature", "unsupported", "over_search"))
    if not (gold_ids := set(question.gold_ids)):
        return metrics
    metrics["hops"] = len(gold_ids)
    metrics["recall"] = len(gold_ids & episode.retrieved_ids) / len(gold_ids)
    next_turns = zip(episode.turns[1:], _get_turn_completeness(question, episode), strict=False)
    metrics["over_search"] = sum(bool(turn.queries) for turn, complete in next_turns if complete)
    if episode.answers and not episode.abstained:
        metrics["premature"] = not get_evidence_completeness(question, episode)[-1]
        if exact_match(episode.answer, question.answers):
            metrics["unsupported"] = metrics["premature"]
    return metrics


def get_evidence_completeness(question: Question, episode: Episode) -> list[bool]:
    """Return, for each answer, whether every gold passage had been retrieved before it."""
    turns = zip(episode.turns, _get_turn_completeness(question, episode), strict=True)
    return [is_complete for turn, is_complete in turns if turn.action == "answer"]


def _get_turn_completeness(question: Question, episode: Episode) -> list[bool]:
    """Return, for each turn, whether every gold passage had been retrieved by its end."""
    retrieved_ids = accumulate((turn.retrieved_ids for turn in episode.turns), or_)
    return [ids.issuperset(question.gold_ids) for ids in retrieved_ids]
