"""The hindsight teacher's targets for the states that a `sarl-plus` episode reached."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from sarl.agent.episode import Episode, Span, Turn, get_free_text_spans
from sarl.data.types import Passage
from sarl.methods.teacher import Teacher


@dataclass(frozen=True)
class StateLabel:
    """The label of the state in which the policy wrote the draft at `draft_index`."""

    draft_index: int
    has_evidence: bool
    correction: tuple[Span, Turn] | None
    """A query that found no evidence or a wrong answer, and the turn that should replace it."""


async def iterate_state_labels(
    episode: Episode, is_correct: list[bool], teacher: Teacher
) -> AsyncIterator[StateLabel]:
    """Label the state of each draft, unless the teacher cannot complete the search from it."""
    shown, draft_index = list[Passage](), -1
    for turn, next_turn in zip(episode.turns, [*episode.turns[1:], None], strict=True):
        shown += turn.passages
        if turn.action != "answer":
            continue
        draft_index += 1
        draft_spans = episode.assessments[draft_index].spans
        if teacher.has_evidence(shown):
            answer = get_free_text_spans(draft_spans)[-1], Turn("answer", teacher.get_answer(shown))
            yield StateLabel(draft_index, True, None if is_correct[draft_index] else answer)
        elif next_turn and teacher.adds_evidence(shown, next_turn.passages):
            yield StateLabel(draft_index, False, None)
        elif query := await teacher.find_query(shown):
            is_search = next_turn is not None and next_turn.action == "search"
            span = _find_next_query(episode, draft_spans) if is_search else None
            yield StateLabel(draft_index, False, (span, Turn("search", query)) if span else None)


def _find_next_query(episode: Episode, draft_spans: list[Span]) -> Span:
    """Return the first free text of the main context that the draft's branch does not share."""
    shared = set(draft_spans)
    return next(span for span in get_free_text_spans(episode.spans) if span not in shared)
