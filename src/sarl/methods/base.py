"""The `Method` interface: how an episode runs, and how it is scored."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

from sarl.agent.episode import Episode, Turn, count_distinct_queries
from sarl.agent.loop import Rollout
from sarl.agent.renderers.base import Renderer
from sarl.agent.tokenizer import Tokenizer
from sarl.config.settings import MethodSettings, Settings
from sarl.data.types import Question
from sarl.methods.outcomes import Outcome
from sarl.methods.score import Credit, Score, SupervisedTargets, WeightedTargets, sum_components
from sarl.methods.teacher import Teacher

# For an invalid turn or no answer. It is below every other reward, so giving up never pays.
FAILURE_REWARD = -1.5
# A reward, or its named terms.
Reward = float | Mapping[str, float]
# The members of `Rollout` whose default behaviour an exported model's loop reproduces.
_LOOP_MEMBERS = ("tools", "offers_tools", "reflection_tag", "act", "get_legal_actions")


class Method:
    """Override `infer` and `explore` for the episode; `reward`, `credits` and `lessons` for its
    score. A running episode has the question's text only; scoring also gets the gold answers.
    """

    settings_class: ClassVar[type[MethodSettings]] = MethodSettings
    """Its fields become flags and TOML keys, and `self.settings` holds their values."""
    defaults: ClassVar[Mapping[str, Any]] = MappingProxyType({})
    """Values for any setting. They override a preset's, and a user's override them."""
    rollout_class: ClassVar[type[Rollout]] = Rollout
    uses_retriever: ClassVar[bool] = True
    supports_free_mode: ClassVar[bool] = True
    """Whether `explore` can run in free mode."""
    drafts_answers: ClassVar[bool] = False
    """Whether `explore` answers on branches, so that the main context gets no feedback."""
    can_abstain: ClassVar[bool] = False
    """Whether it is trained and evaluated on unanswerable questions too."""

    def __init__(self, settings: Settings) -> None:
        self.settings = self.settings_class.from_settings(settings)
        self.outcome_scorer = Outcome(settings)

    async def infer(self, rollout: Rollout) -> None:
        """Run an episode for validation, evaluation or `ask`."""
        await rollout.search_and_answer()

    async def explore(self, rollout: Rollout) -> None:
        """Run an episode for training."""
        await self.infer(rollout)

    def reward(self, episode: Episode, question: Question) -> Reward:
        """Return the episode's reward before `repeat_cost`, or a mapping of its named terms."""
        return self.outcome(episode, question)

    def credits(self, episode: Episode, question: Question) -> list[Credit]:
        """Assign rewards to spans. By default every span gets the episode's reward."""
        spans = [span for sequence in episode.sequences for span in sequence]
        return [Credit(spans, self.get_episode_reward(episode, question))]

    def lessons(
        self, episode: Episode, question: Question, tokenizer: Tokenizer
    ) -> SupervisedTargets:
        """Return targets that are trained with cross-entropy beside the policy gradient."""
        return {}

    async def label_states(
        self, episode: Episode, question: Question, teacher: Teacher, renderer: Renderer
    ) -> WeightedTargets:
        """Return the hindsight teacher's targets for the states that the episode reached."""
        return {}

    def outcome(self, episode: Episode, question: Question) -> float:
        """Return the last answer's correctness, or 0 if there is no answer."""
        return (self.score_answers(episode, question) or [0.0])[-1]

    def score_answers(self, episode: Episode, question: Question) -> list[float]:
        """Return each answer's correctness, in order."""
        return self.outcome_scorer.score_answers(episode, question)

    def score_episode(self, episode: Episode, question: Question, tokenizer: Tokenizer) -> Score:
        """Call each scoring hook once. With a single credit, its reward is the episode's."""
        credits = self.credits(episode, question)
        if len(credits) != 1:
            self.get_episode_reward(episode, question)
        components = episode.cached_reward_components or {}
        if len(credits) == 1 and (
            not components or sum_components(components) != credits[0].reward
        ):
            components = {"reward": credits[0].reward}
        targets = self.lessons(episode, question, tokenizer)
        return Score(self.score_answers(episode, question), components, credits, targets)

    def get_episode_reward(self, episode: Episode, question: Question) -> float:
        """Return `reward` less the repeat penalty, unless `reward` has a `repeat_cost` term."""
        if episode.cached_reward_components is None:
            reward = self.reward(episode, question)
            components = dict(reward) if isinstance(reward, Mapping) else {"reward": float(reward)}
            if self.settings.repeat_cost:
                components.setdefault("repeat_cost", -self.compute_repeat_penalty(episode.turns))
            episode.cached_reward_components = components
        return sum_components(episode.cached_reward_components)

    def compute_repeat_penalty(self, turns: list[Turn]) -> float:
        repeat_count = sum(len(turn.queries) for turn in turns) - count_distinct_queries(turns)
        return self.settings.repeat_cost * repeat_count

    @property
    def uses_default_loop(self) -> bool:
        """Whether `infer` runs the plain search-and-answer loop."""
        return type(self).infer is Method.infer and self._has_default_actions()

    @property
    def returns_first_answer(self) -> bool:
        """Whether the first answer that `infer` samples is final, so that it can be streamed."""
        return type(self).infer is Method.infer

    @classmethod
    def diagnose(cls, metrics: Mapping[str, float], settings: Settings) -> dict[str, str]:
        """Return warnings by name, given the mean `metrics` of recent training steps."""
        return {}

    def _has_default_actions(self) -> bool:
        return all(getattr(self.rollout_class, n) == getattr(Rollout, n) for n in _LOOP_MEMBERS)


class InferenceOnlyMethod(Method):
    """A baseline that is evaluated and never trained."""

    defaults = MappingProxyType({"think_tokens": 0})
