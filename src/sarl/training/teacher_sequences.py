"""The supervised sequences for one question, from the hindsight teacher's demonstration."""

import random
from contextlib import suppress

from sarl.agent import protocol
from sarl.agent.episode import Assessment, Turn
from sarl.agent.tokenizer import Tokenizer
from sarl.agent.transcript import ContextOverflowError
from sarl.config.settings import Settings
from sarl.data.types import Question
from sarl.methods import get_method_class
from sarl.methods.assessor import AssessorSettings, assess, assess_branch, format_feedback
from sarl.methods.supervision import CHOICE_WEIGHT
from sarl.methods.teacher import Teacher, TeacherTurn
from sarl.retrieval.retriever import Retriever
from sarl.training.replay import Replay, WeightedSequence, build_weighted_sequence
from sarl.utils.seeds import derive_seed

# Without such episodes the last passage is always evidence, and the policy reads no other.
NEEDLESS_SEARCH_PROBABILITY = 0.3


async def build_teacher_sequences(
    question: Question, retriever: Retriever, tokenizer: Tokenizer, settings: Settings
) -> list[WeightedSequence]:
    """Return the episode and its assessments, or [] if the teacher fails or exceeds a limit."""
    seed = derive_seed(settings.seed, question.prompt_text)
    teacher = Teacher(question, retriever, tokenizer, settings)
    turns = await teacher.demonstrate(seed)
    builder, rng = _SequenceBuilder(question, turns, settings, tokenizer), random.Random(seed + 1)
    if not turns or not (sequences := await builder.build_episode()):
        return []
    if rng.random() < NEEDLESS_SEARCH_PROBABILITY:
        sequences += await builder.build_late_answer(await teacher.repeat_last_search(turns))
    assessed = [index for index, turn in enumerate(turns) if turn.assessment]
    with suppress(ContextOverflowError):
        if get_method_class(settings).drafts_answers:
            for index in assessed:
                sequences += await builder.build_verdict(index)
        # One incomplete search and the complete one, so that the verdicts are balanced.
        if len(assessed) > 1 and rng.random() < settings.teacher_assessments:
            for index in (rng.choice(assessed[:-1]), assessed[-1]):
                sequences += await builder.build_assessment(index)
    return sequences


class _SequenceBuilder:
    """Each sequence replays its own prefix, which the prefix tree then computes once."""

    def __init__(
        self, question: Question, turns: list[TeacherTurn], settings: Settings, tokenizer: Tokenizer
    ) -> None:
        self._question, self._turns = question.prompt_text, turns
        self._settings, self._tokenizer = settings, tokenizer
        self._assessor_settings = AssessorSettings.from_settings(settings)

    async def build_episode(self) -> list[WeightedSequence]:
        replay = Replay(self._question, self._settings, self._tokenizer)
        for index, step in enumerate(self._turns):
            choice_weight = CHOICE_WEIGHT if index else 1.0
            choice_weight *= self._settings.teach_stopping
            await replay.append_turn(step.turn, choice_weight, float(not step.is_detour))
        return [replay.build_sequence()] if replay.is_within_limits else []

    async def build_late_answer(self, needless_search: Turn) -> list[WeightedSequence]:
        """Return the answer after a search that the teacher would not have made."""
        replay = Replay(self._question, self._settings, self._tokenizer)
        *searches, answer = (step.turn for step in self._turns)
        for turn in (*searches, needless_search):
            await replay.append_turn(turn, 0.0, 0.0)
        await replay.append_turn(answer, CHOICE_WEIGHT * self._settings.teach_stopping, 1.0)
        return [replay.build_sequence()] if replay.is_within_limits else []

    async def build_verdict(self, index: int) -> list[WeightedSequence]:
        """Return a bare verdict on a draft, in place of the turn at `index`."""
        replay, label = await self._replay_draft(index)
        replay.replies = [int(not label.complete)]
        await assess_branch(replay.rollout, replay.rollout.main, self._assessor_settings)
        spans = replay.rollout.main.spans
        weights = {s: CHOICE_WEIGHT for s in spans if s.allowed_token_ids}
        return [build_weighted_sequence(spans, weights)]

    async def build_assessment(self, index: int) -> list[WeightedSequence]:
        """Return an assessment in an isolated context and, if INCOMPLETE, the revision's search."""
        replay, label = await self._replay_draft(index)
        rollout, settings = replay.rollout, self._assessor_settings
        fields = map(protocol.escape_tags, (label.constraints, label.analysis))
        replay.replies = [*fields, int(not label.complete)]
        rollout.settings = rollout.settings.model_copy(update={"mode": "guided"})
        assessment = await assess(rollout, rollout.main.create_isolated_context(), settings)
        if assessment.garbled:
            raise ContextOverflowError
        weights = {
            span: CHOICE_WEIGHT if span.allowed_token_ids else 1.0
            for span in assessment.spans
            if span.source == "model"
        }
        sequences = [build_weighted_sequence(assessment.spans, weights)]
        if not label.complete:
            rollout.append_feedback(format_feedback(label, settings), settings.feedback == "user")
            await replay.append_turn(self._turns[index].turn, 1.0, 1.0)
            sequences += [replay.build_sequence()] if replay.is_within_limits else []
        return sequences

    async def _replay_draft(self, index: int) -> tuple[Replay, Assessment]:
        """Replay without loss up to the turn at `index`, and answer with its draft instead."""
        replay, step = Replay(self._question, self._settings, self._tokenizer), self._turns[index]
        assert step.draft
        assert step.assessment
        for earlier in self._turns[:index]:
            await replay.append_turn(earlier.turn, 0.0, 0.0)
        await replay.append_turn(step.draft, 0.0, 0.0)
        return replay, step.assessment
