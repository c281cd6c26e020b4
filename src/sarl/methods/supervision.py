"""Cross-entropy targets that replace a sampled choice or a sampled answer."""

import math

from sarl.agent import protocol
from sarl.agent.episode import Episode, Span, Turn, get_free_text_spans
from sarl.agent.renderers.base import Renderer
from sarl.agent.tokenizer import Tokenizer
from sarl.methods.score import SupervisedTargets, WeightedTargets

# A choice that is at least this probable gets no target, which saves computing its context.
SUPERVISION_PROBABILITY_CUTOFF = 0.9
# The weight of the teacher's choice to search or stop, beside 1 for a token of a query or answer.
CHOICE_WEIGHT = 4.0


def build_choice_target(spans: list[Span], option_index: int) -> SupervisedTargets:
    """Return a target for `option_index` at the last binary choice in `spans`.

    Return `{}` if there is no choice, or if that option's sampling probability is at least
    `SUPERVISION_PROBABILITY_CUTOFF`.
    """
    choice = next((span for span in reversed(spans) if span.allowed_token_ids), None)
    if choice is None:
        return {}
    target, sampled_probability = (
        [choice.allowed_token_ids[option_index]],
        math.exp(choice.logprobs[0]),
    )
    probability = sampled_probability if choice.tokens == target else 1 - sampled_probability
    return {choice: target} if probability < SUPERVISION_PROBABILITY_CUTOFF else {}


def build_weighted_choice_target(spans: list[Span], option_index: int) -> WeightedTargets:
    targets = build_choice_target(spans, option_index)
    return {span: (tokens, CHOICE_WEIGHT) for span, tokens in targets.items()}


def build_argument_target(span: Span, turn: Turn, renderer: Renderer) -> WeightedTargets:
    """Return a target for the query or the answer of `turn` in place of the sampled `span`."""
    tokens, opening_length = renderer.encode_turn(turn, "")
    # The loop appends the last token of a guided action.
    is_sampled_end = tokens[-1] in renderer.tokenizer.end_ids
    return {span: (tokens[opening_length : None if is_sampled_end else -1], 1.0)}


def build_answer_target(
    episode: Episode, draft_index: int, answer: str, tokenizer: Tokenizer
) -> SupervisedTargets:
    """Return a target for `answer` in place of the draft that was assessed at `draft_index`."""
    tokens = tokenizer.encode_text(f" {protocol.escape_tags(answer)}")
    draft = get_free_text_spans(episode.assessments[draft_index].spans)[-1]
    return {draft: tokens + tokenizer.encode_template_text(episode.answer_suffix)}
