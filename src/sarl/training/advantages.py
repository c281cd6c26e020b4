"""From a group of scored episodes to each span's advantage, and on to a training batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from sarl.agent.episode import Episode, Span
from sarl.agent.tokenizer import Tokenizer
from sarl.data.types import Question
from sarl.methods.base import Method
from sarl.methods.score import Credit, Score, SupervisedTargets, WeightedTargets
from sarl.model.prefix_tree import Target, TrainingSequence
from sarl.utils.errors import SarlError

# Added to the standard deviation, so that nearly equal rewards give small advantages.
ADVANTAGE_STD_EPSILON = 0.1
_ZERO_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Group:
    """The episodes on one question, and the advantage of each span that may carry loss."""

    question: Question
    episodes: list[Episode]
    scores: list[Score | None]
    """One for each episode; None if the episode failed."""
    advantages: dict[Span, float]
    number: int = 0
    """The group's index in its step."""
    teacher_targets: WeightedTargets = field(default_factory=dict)

    @property
    def supervised_targets(self) -> SupervisedTargets:
        scores = filter(None, self.scores)
        return {span: ids for score in scores for span, ids in score.supervised_targets.items()}

    @property
    def has_signal(self) -> bool:
        return any(self.advantages.values()) or bool(
            self.supervised_targets or self.teacher_targets
        )


@dataclass
class Batch:
    """Training sequences. The other lists have one entry for each target of `rows`."""

    rows: list[TrainingSequence] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    """For a supervised target, the weight of its cross-entropy."""
    sampled_logprobs: list[float] = field(default_factory=list)
    is_supervised: list[bool] = field(default_factory=list)

    def add_sampled(
        self, sequence: TrainingSequence, advantages: list[float], logprobs: list[float]
    ) -> None:
        self.rows.append(sequence)
        self.advantages += advantages
        self.sampled_logprobs += logprobs
        self.is_supervised += [False] * len(sequence.targets)

    def add_supervised(self, sequence: TrainingSequence, weights: list[float]) -> None:
        self.rows.append(sequence)
        self.advantages += weights
        self.sampled_logprobs += [0.0] * len(sequence.targets)
        self.is_supervised += [True] * len(sequence.targets)


def score_group(
    question: Question,
    episodes: list[Episode],
    method: Method,
    tokenizer: Tokenizer,
    number: int = 0,
) -> Group:
    """Score each episode that did not fail, and compute the advantages within the group."""
    settings = method.settings
    scores = [None if e.error else method.score_episode(e, question, tokenizer) for e in episodes]
    credits, is_masked = list[Credit](), list[bool]()
    for episode, score in zip(episodes, scores, strict=True):
        for credit in score.credits if score else ():
            if not math.isfinite(credit.reward - (credit.baseline or 0)):
                raise SarlError(f"question {question.id} got the reward {credit.reward}")
            credits.append(credit)
            is_masked.append(settings.mask_overlong and episode.ending in ("turns", "context"))
    values = compute_advantages(credits, settings.scale_advantages)
    advantages = {
        span: value
        for credit, value, masked in zip(credits, values, is_masked, strict=True)
        for span in credit.spans
        # Greedy tokens were not sampled from the policy, so they have no policy gradient.
        if not masked and span.source == "model" and span.temperature
    }
    return Group(question, episodes, scores, advantages, number)


def compute_advantages(credits: Sequence[Credit], scale: bool) -> list[float]:
    """Return each credit's reward less its baseline, which is the group's mean by default.

    If `scale`, all are divided by one standard deviation, to which the credits with a baseline of
    their own add their squared advantages.
    """
    group_rewards = [credit.reward for credit in credits if credit.baseline is None] or [0.0]
    mean = fmean(group_rewards)
    advantages = [c.reward - (mean if c.baseline is None else c.baseline) for c in credits]
    if scale:
        pairs = zip(credits, advantages, strict=True)
        squares = [value**2 for credit, value in pairs if credit.baseline is None or credit.spans]
        divisor = math.sqrt(math.fsum(squares) / len(group_rewards)) + ADVANTAGE_STD_EPSILON
        advantages = [value / divisor for value in advantages]
    advantages = [
        value if credit.min_advantage is None else max(value, credit.min_advantage)
        for credit, value in zip(credits, advantages, strict=True)
    ]
    return [value if abs(value) > _ZERO_TOLERANCE else 0.0 for value in advantages]


def build_batch(groups: Sequence[Group], keep_zeros: bool) -> Batch:
    """Return a sequence for each supervised target and each context with a nonzero advantage.

    `keep_zeros` also keeps the spans whose advantage is zero, which a KL term needs.
    """
    batch = Batch()
    for group in groups:
        # Branches share spans, so each span is removed from these once it is in the batch.
        advantages, supervised_targets = dict(group.advantages), group.supervised_targets
        if group.has_signal:
            # No loop forces an exported agent's first call, so the model must learn to open it.
            forced_calls = (e.forced_call for e in group.episodes if e.forced_call)
            supervised_targets |= {span: span.tokens for span in forced_calls}
        weighted_targets = {span: (ids, 1.0) for span, ids in supervised_targets.items()}
        weighted_targets |= group.teacher_targets
        for spans in (spans for episode in group.episodes for spans in episode.sequences):
            tokens, targets = list[int](), list[Target]()
            token_advantages, logprobs = list[float](), list[float]()
            for span in spans:
                labels, weight = weighted_targets.pop(span, ([], 0.0))
                if labels:
                    label_targets = _build_targets(len(tokens), len(labels), 1.0, span)
                    sequence = TrainingSequence(tokens + labels, label_targets)
                    batch.add_supervised(sequence, [weight] * len(labels))
                advantage, length = advantages.pop(span, None), len(span.tokens)
                if advantage is not None and (advantage or keep_zeros):
                    targets += _build_targets(len(tokens), length, span.temperature, span)
                    token_advantages += [advantage] * length
                    logprobs += span.logprobs
                tokens += span.tokens
            if targets:
                batch.add_sampled(TrainingSequence(tokens, targets), token_advantages, logprobs)
    return batch


def _build_targets(start: int, count: int, temperature: float, span: Span) -> list[Target]:
    positions = range(start, start + count)
    return [Target(position, temperature, span.allowed_token_ids) for position in positions]
