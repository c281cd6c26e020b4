"""SARL with revisions that stay in the distribution of inference.

After each search the policy drafts an answer on a branch of its context, and gives a verdict
there. On INCOMPLETE the branch is discarded and the search continues, so the main context holds no
feedback. The first correct draft marks where the search should stop.
"""

from dataclasses import dataclass
from types import MappingProxyType

from pydantic import Field

from sarl.agent.episode import Episode, get_free_text_spans
from sarl.agent.loop import Rollout
from sarl.agent.renderers.base import Renderer
from sarl.agent.tokenizer import Tokenizer
from sarl.data.scoring import SCORES, contains_answer
from sarl.data.types import Question
from sarl.methods.assessing import AssessingMethod
from sarl.methods.assessor import VerdictSettings, assess_branch
from sarl.methods.score import Credit, SupervisedTargets, WeightedTargets
from sarl.methods.state_labels import iterate_state_labels
from sarl.methods.supervision import (
    build_answer_target,
    build_argument_target,
    build_choice_target,
    build_weighted_choice_target,
)
from sarl.methods.teacher import Teacher, is_guessable

# The option indices of the action choice and of the verdict.
SEARCH, ANSWER = range(2)
COMPLETE, INCOMPLETE = range(2)


class SarlPlusSettings(VerdictSettings):
    """The settings of `sarl-plus`."""

    teacher_labels: bool = Field(
        False, description="if a question has gold passages, the teacher labels each state"
    )
    teach_verdicts: bool = Field(True, description="supervise the verdict on each draft")
    teach_answers: bool = Field(True, description="supervise a gold answer that a passage showed")
    teach_searching: bool = Field(
        False, description="supervise searching while no passage contains a gold answer"
    )


class DraftingRollout(Rollout):
    @property
    def remaining_turns(self) -> int:
        """Drafts use no turns."""
        return self.settings.max_turns - sum(turn.action != "answer" for turn in self.episode.turns)


@dataclass(frozen=True)
class Draft:
    is_correct: bool
    shown_answer: str
    """A gold answer that the passages before this draft contain, or ""."""
    value: float

    @property
    def is_sufficient(self) -> bool:
        """Whether the search could have stopped here."""
        return self.is_correct or bool(self.shown_answer)


class SarlPlus(AssessingMethod):
    settings_class = SarlPlusSettings
    settings: SarlPlusSettings
    # A higher momentum makes the policy oscillate between always and never stopping.
    defaults = MappingProxyType({"momentum": 0.3})
    rollout_class = DraftingRollout
    supports_free_mode = False
    drafts_answers = True

    async def explore(self, rollout: Rollout) -> None:
        episode, main = rollout.episode, rollout.main
        while True:
            preamble, actions = await rollout.generate_preamble(), rollout.get_legal_actions("")
            tools = tuple(action for action in actions if action != "answer")
            if "answer" in actions:
                # The policy's own choice is sampled only so that it can be supervised.
                action_branch = main.create_branch("action")
                await rollout.sample_action_type((*tools[:1], "answer"), action_branch)
                draft_branch = main.create_branch("draft")
                draft = await rollout.generate_action(preamble, ("answer",), draft_branch)
                assessment = await assess_branch(rollout, draft_branch, self.settings)
                draft.action = "answer"  # an empty draft is wrong, not invalid
                episode.turns.append(draft)
                episode.auxiliary_contexts.append(action_branch.spans)
                if assessment.complete:
                    episode.ending = "complete"
                    return
                if not tools:
                    episode.ending = "turns"
                    return
                if len(episode.assessments) >= self.settings.max_assessments:
                    episode.ending = "assessments"
                    return
            episode.turns.append(turn := await rollout.generate_action(preamble, tools, main))
            if turn.action == "invalid":
                episode.ending = "invalid"
                return
            rollout.append_observation(await rollout.act(turn))

    def reward(self, episode: Episode, question: Question) -> dict[str, float]:
        """The best draft's value. Only the queries before that draft can cost a penalty."""
        drafts = self._score_drafts(episode, question)
        best_index = _find_best_index(drafts)
        terms = {"best_draft": drafts[best_index].value if drafts else 0.0}
        if self.settings.repeat_cost:
            turns = episode.get_turns_through_answer(best_index)
            terms["repeat_cost"] = -self.compute_repeat_penalty(turns)
        return terms

    def credits(self, episode: Episode, question: Question) -> list[Credit]:
        """The best draft and the queries before it get the reward's advantage.

        A sufficient search is never pushed down for being longer than another.
        """
        reward = self.get_episode_reward(episode, question)
        if not (drafts := self._score_drafts(episode, question)):
            return [Credit(episode.spans, reward)]
        best = drafts[best_index := _find_best_index(drafts)]
        spans = get_free_text_spans(episode.assessments[best_index].spans)
        if best.shown_answer and not best.is_correct:
            spans = spans[:-1]  # the value is the evidence's, not the draft's
        has_repeats = reward < round(best.value, 12)
        min_advantage = 0.0 if best.is_sufficient and not has_repeats else None
        return [Credit(spans, reward, min_advantage=min_advantage)]

    def lessons(
        self, episode: Episode, question: Question, tokenizer: Tokenizer
    ) -> SupervisedTargets:
        if self._uses_teacher(question):
            return {}
        drafts = self._score_drafts(episode, question)
        stop_index = next((i for i, draft in enumerate(drafts) if draft.is_sufficient), None)
        if self._is_guessable(question):
            # A correct guess says nothing about the evidence, so no choice is supervised.
            if drafts and stop_index is None and self.settings.teach_answers:
                return build_answer_target(episode, -1, question.answers[0], tokenizer)
            return {}
        if stop_index is None:
            return self._build_search_targets(episode, question)
        targets = self._build_stop_targets(episode, stop_index)
        if not (draft := drafts[stop_index]).is_correct:
            targets |= build_answer_target(episode, stop_index, draft.shown_answer, tokenizer)
        return targets

    async def label_states(
        self, episode: Episode, question: Question, teacher: Teacher, renderer: Renderer
    ) -> WeightedTargets:
        targets, settings = WeightedTargets(), self.settings
        if not self._uses_teacher(question):
            return targets
        is_correct = [
            score >= settings.threshold for score in self.score_answers(episode, question)
        ]
        async for label in iterate_state_labels(episode, is_correct, teacher):
            index, should_stop = label.draft_index, label.has_evidence
            verdict, action = (COMPLETE, ANSWER) if should_stop else (INCOMPLETE, SEARCH)
            if self._supervises_verdicts:
                targets |= build_weighted_choice_target(episode.assessments[index].spans, verdict)
            if settings.teach_stopping:
                targets |= build_weighted_choice_target(episode.auxiliary_contexts[index], action)
            if label.correction and (settings.teach_answers or not should_stop):
                targets |= build_argument_target(*label.correction, renderer)
        return targets

    def _uses_teacher(self, question: Question) -> bool:
        settings = self.settings
        return settings.teacher_labels and settings.outcome in SCORES and bool(question.gold_ids)

    def _build_stop_targets(self, episode: Episode, stop_index: int) -> SupervisedTargets:
        """Supervise searching before the draft `stop_index`, and stopping at it."""
        targets = SupervisedTargets()
        for index in range(stop_index + 1):
            verdict, action = (COMPLETE, ANSWER) if index == stop_index else (INCOMPLETE, SEARCH)
            if self._supervises_verdicts:
                targets |= build_choice_target(episode.assessments[index].spans, verdict)
            if self.settings.teach_stopping:
                targets |= build_choice_target(episode.auxiliary_contexts[index], action)
        return targets

    def _build_search_targets(self, episode: Episode, question: Question) -> SupervisedTargets:
        """Supervise an episode with no sufficient draft, which should not have stopped."""
        targets, answers = SupervisedTargets(), self._get_extractive_answers(question)
        is_answer_missing = answers and not any(
            contains_answer(passage, answers) for passage in episode.passages
        )
        if self.settings.teach_searching and is_answer_missing:
            for action_spans in episode.auxiliary_contexts:
                targets |= build_choice_target(action_spans, SEARCH)
        if self._supervises_verdicts and episode.ending == "complete":
            targets |= build_choice_target(episode.assessments[-1].spans, INCOMPLETE)
        return targets

    @property
    def _supervises_verdicts(self) -> bool:
        return self.settings.teach_verdicts and not self.settings.random_verdicts

    def _score_drafts(self, episode: Episode, question: Question) -> list[Draft]:
        """A draft's value is its outcome, at least `threshold` once a passage shows a gold answer,
        times `alpha` for each earlier draft.
        """
        settings, outcomes = self.settings, self.score_answers(episode, question)
        answers = self._get_extractive_answers(question) if settings.teach_answers else ()
        drafts, shown_answer = list[Draft](), ""
        for turn in episode.turns:
            shown = (a for a in answers if any(contains_answer(p, a) for p in turn.passages))
            shown_answer = shown_answer or next(shown, "")
            if turn.action == "answer":
                outcome = outcomes[len(drafts)]
                value = max(outcome, settings.threshold * bool(shown_answer))
                value *= settings.alpha ** len(drafts)
                drafts.append(Draft(outcome >= settings.threshold, shown_answer, value))
        return drafts

    def _get_extractive_answers(self, question: Question) -> tuple[str, ...]:
        """Return the gold answers whose presence in a passage shows that the search is complete."""
        is_extractive = self.settings.outcome in SCORES and not self._is_guessable(question)
        return question.answers if is_extractive else ()

    def _is_guessable(self, question: Question) -> bool:
        return self.settings.outcome in SCORES and is_guessable(question)


def _find_best_index(drafts: list[Draft]) -> int:
    """Return the index of the first draft with the highest value, or of the last if all are 0."""
    values = [draft.value for draft in drafts]
    return values.index(max(values)) if any(values) else max(len(values) - 1, 0)
