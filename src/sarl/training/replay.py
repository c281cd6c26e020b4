"""Replay a demonstration through the method's own rollout, to get the tokens of a real episode."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from sarl.agent.episode import Episode, Span, Turn
from sarl.agent.sampler import Completion, SamplingRequest
from sarl.agent.tokenizer import Tokenizer
from sarl.config.settings import Settings
from sarl.data.types import Passage
from sarl.methods import get_method_class
from sarl.model.prefix_tree import Target, TrainingSequence


class WeightedSequence(NamedTuple):
    sequence: TrainingSequence
    weights: list[float]
    """The weight of each target's cross-entropy."""


def build_weighted_sequence(spans: list[Span], weights: Mapping[Span, float]) -> WeightedSequence:
    """Return the tokens of `spans`, with a target for each token of a span that has a weight."""
    tokens, targets, target_weights = list[int](), list[Target](), list[float]()
    for span in spans:
        if weight := weights.get(span):
            positions = range(len(tokens), len(tokens) + len(span.tokens))
            targets += (Target(position, 1.0, span.allowed_token_ids) for position in positions)
            target_weights += [weight] * len(positions)
        tokens += span.tokens
    return WeightedSequence(TrainingSequence(tokens, targets), target_weights)


async def replay_demonstration(
    demonstration: Episode, settings: Settings, tokenizer: Tokenizer
) -> list[WeightedSequence]:
    """Return a sequence whose targets are the policy's tokens, or [] if it exceeds a limit."""
    replay = Replay(demonstration.question, settings, tokenizer)
    for turn in demonstration.turns:
        await replay.append_turn(turn, float(settings.teach_stopping), 1.0)
    return [replay.build_sequence()] if replay.is_within_limits else []


class Replay:
    """A rollout whose turns and passages are given. It is its own sampler and retriever."""

    def __init__(self, question: str, settings: Settings, tokenizer: Tokenizer) -> None:
        self._settings, self._tokenizer = settings, tokenizer
        rollout_class = get_method_class(settings).rollout_class
        self.rollout = rollout_class(question, self, tokenizer, self, settings, 1.0, 0)
        self.replies: list[str | int] = []
        """What `sample` returns next: the text of a field, or the index of an option."""
        self._pending_results: list[list[Passage]] = []
        self._weights: dict[Span, float] = {}
        self.is_within_limits = True

    async def append_turn(self, turn: Turn, choice_weight: float, argument_weight: float) -> None:
        """Append `turn` and its observation. The tokens up to its argument reveal the choice."""
        rollout, main, settings = self.rollout, self.rollout.main, self._settings
        main.append_template_text(rollout.renderer.delimiters.open_thought)
        tokens, opening_length = rollout.renderer.encode_turn(turn, rollout.reflection_tag)
        parts = [
            (tokens[:opening_length], choice_weight),
            (tokens[opening_length:], argument_weight),
        ]
        for part, weight in parts:
            main.append_tokens("model", part)
            self._weights[main.spans[-1]] = weight
        if settings.mode == "guided" and tokens[-1] not in self._tokenizer.end_ids:
            # The loop closes a guided action, so a following newline can merge with its last token.
            main.spans.append(Span("loop", [main.spans[-1].tokens.pop()]))
            self._weights[main.spans[-1]] = argument_weight
        self.is_within_limits &= (
            turn.action in rollout.actions
            and (turn.action == "answer" or rollout.can_search)
            and len(rollout.episode.turns) < settings.max_turns
            and len(tokens) <= settings.turn_tokens
            and main.remaining_tokens >= 0
        )
        thought = turn.thought if rollout.renderer.thinking else ""
        rollout.episode.turns.append(Turn(turn.action, turn.text, thought, turn.reflection))
        if turn.action != "answer" and self.is_within_limits:
            await self._append_observation(turn)

    def build_sequence(self) -> WeightedSequence:
        return build_weighted_sequence(self.rollout.main.spans, self._weights)

    async def sample(self, request: SamplingRequest) -> Completion:
        if isinstance(reply := self.replies.pop(0), int):
            return Completion([request.allowed_token_ids[reply]], [], "length")
        return Completion(self._tokenizer.encode_text(f" {reply} </"), [], "stop")

    def search(self, query: str, top_k: int) -> list[Passage]:
        return self._pending_results.pop(0)

    async def _append_observation(self, turn: Turn) -> None:
        rollout = self.rollout
        # If a search has several queries, its passages are divided evenly among them.
        query_count = len(rollout.parse_queries(turn.text))
        size = math.ceil(len(turn.passages) / max(1, query_count))
        self._pending_results = [
            turn.passages[index * size : (index + 1) * size] for index in range(query_count)
        ]
        rollout.settings = rollout.settings.model_copy(update={"top_k": size})
        rollout.append_observation(await rollout.act(rollout.episode.turns[-1]))
