"""Self-Assessment Reinforcement Learning (Lee et al., arXiv 2610.30435).

1. The policy runs think, search and answer turns.
2. After each answer the same weights assess the trajectory in an isolated context, without the
   gold answer. They list the question's constraints, say which the evidence resolves, and give a
   verdict. A missing or unparsable verdict counts as INCOMPLETE.
3. On INCOMPLETE the assessment enters the main context as feedback, and the policy revises. On
   COMPLETE the episode ends, and the main context never sees the assessment.
4. The reward is R = r_final * alpha^(n-1) + lambda * r_assess, with alpha 0.8 and lambda 0.5. An
   invalid turn or no answer gets `FAILURE_REWARD`, -1.5, which is below every R.
5. GRPO optimizes R over the tokens that the model sampled. Passages and feedback carry no loss.
6. Inference runs step 1 alone.
"""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Literal

from pydantic import Field

from sarl.agent.episode import Episode
from sarl.agent.loop import Rollout
from sarl.data.types import Question
from sarl.methods.assessing import AssessingMethod
from sarl.methods.assessor import AssessorSettings, assess, format_feedback
from sarl.methods.base import FAILURE_REWARD
from sarl.methods.score import Credit, sum_components

# r_assess, by whether the first answer and the last are correct.
TRANSITION_REWARD = {
    (False, True): 1.0,
    (True, True): 1.0,
    (False, False): -0.1,
    (True, False): -2.0,
}


def compute_reward_terms(
    outcomes: Sequence[float],
    alpha: float,
    transition_weight: float,
    threshold: float,
    penalty: bool,
) -> dict[str, float]:
    """Step 4. `outcomes` holds each answer's correctness in order, and `threshold` binarizes it.

    Every answer is assessed once, so the number of assessments n is the number of answers.
    """
    if not outcomes:
        return {"failure": FAILURE_REWARD}
    r_final, n = outcomes[-1], len(outcomes)
    r_assess = TRANSITION_REWARD[outcomes[0] >= threshold, outcomes[-1] >= threshold]
    if not penalty:
        r_assess = max(r_assess, 0.0)
    return {"final_answer": r_final * alpha ** (n - 1), "transition": transition_weight * r_assess}


def dual_reward(
    outcomes: Sequence[float],
    alpha: float = 0.8,
    transition_weight: float = 0.5,
    threshold: float = 0.5,
    penalty: bool = True,
) -> float:
    """Return R for the answers whose correctness is `outcomes`, in order."""
    terms = compute_reward_terms(outcomes, alpha, transition_weight, threshold, penalty)
    return sum_components(terms)


class SarlSettings(AssessorSettings):
    """The settings of `sarl`."""

    transition_weight: float = Field(0.5, ge=0, description="lambda, the weight of r_assess")
    penalty: bool = Field(True, description="if false, r_assess is at least 0")
    credit: Literal["episode", "split"] = Field(
        "episode", description="one advantage an episode, or one for the first pass and revision"
    )
    train_assessments: bool = Field(True, description="assessment tokens get the advantage too")


class Sarl(AssessingMethod):
    settings_class = SarlSettings
    settings: SarlSettings
    defaults = MappingProxyType({"teacher_assessments": 0.5})  # if a warm-up is requested

    async def explore(self, rollout: Rollout) -> None:
        """Steps 1 to 3."""
        episode, settings = rollout.episode, self.settings
        while await rollout.search_and_answer() and settings.max_assessments:
            assessment = await assess(rollout, rollout.main.create_isolated_context(), settings)
            if assessment.complete:
                episode.ending = "complete"
                return
            if len(episode.assessments) == settings.max_assessments:
                episode.ending = "assessments"
                return
            if not rollout.remaining_turns:
                episode.ending = "turns"
                return
            feedback = format_feedback(assessment, settings)
            rollout.append_feedback(feedback, as_user_message=settings.feedback == "user")

    def reward(self, episode: Episode, question: Question) -> dict[str, float]:
        """Step 4. If a limit ends a revision, the formula applies to the answers given."""
        if episode.ending == "invalid":
            return {"failure": FAILURE_REWARD}
        return self._compute_terms(self.score_answers(episode, question))

    def credits(self, episode: Episode, question: Question) -> list[Credit]:
        """Step 5: the spans that share R's advantage."""
        reward = self.get_episode_reward(episode, question)
        assessments = episode.assessments if self.settings.train_assessments else []
        assessment_spans = [span for assessment in assessments for span in assessment.spans]
        if self.settings.credit == "episode":
            return [Credit(episode.spans + assessment_spans, reward)]

        # Split credit is not in the paper. The first pass gets its reward had it been accepted, a
        # revision its gain over repeating the first answer, and an assessment its gain over
        # accepting that answer.
        first_outcome = self.score_answers(episode, question)[:1]
        cost = self.compute_repeat_penalty(episode.get_turns_through_answer(0))
        if_accepted = sum_components(self._compute_terms(first_outcome)) - cost
        if_repeated = (
            sum_components(self._compute_terms(first_outcome * len(episode.answers))) - cost
        )
        return [
            Credit(episode.first_pass, if_accepted),
            Credit(episode.revision, reward, baseline=if_repeated),
            Credit(assessment_spans, reward, baseline=if_accepted),
        ]

    def _compute_terms(self, outcomes: Sequence[float]) -> dict[str, float]:
        s = self.settings
        return compute_reward_terms(outcomes, s.alpha, s.transition_weight, s.threshold, s.penalty)
