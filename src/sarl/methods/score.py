"""An episode's `Score`, which training, the logs and the report all read."""

from collections.abc import Mapping
from dataclasses import dataclass

from sarl.agent.episode import Span

# For each span, the tokens that the model should have sampled in its place.
SupervisedTargets = dict[Span, list[int]]
# The same, each with the weight of its cross-entropy.
WeightedTargets = dict[Span, tuple[list[int], float]]


@dataclass(frozen=True)
class Credit:
    """A reward for the tokens that the model sampled among `spans`."""

    spans: list[Span]
    reward: float
    baseline: float | None = None
    """Subtracted from `reward`. If None, the mean of such credits in the group is subtracted."""
    min_advantage: float | None = None
    """A lower bound on the advantage."""


@dataclass(frozen=True)
class Score:
    outcomes: list[float]
    """Each answer's correctness, in order."""
    components: dict[str, float]
    """The named terms of `reward`."""
    credits: list[Credit]
    supervised_targets: SupervisedTargets

    @property
    def reward(self) -> float:
        return sum_components(self.components)


def sum_components(components: Mapping[str, float]) -> float:
    """Return the sum, rounded so that equal rewards compare equal."""
    return round(sum(components.values()), 12)
