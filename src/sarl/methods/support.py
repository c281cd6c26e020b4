"""A documentation agent: it answers with citations, or abstains.

After each search the model gives a verdict on whether the passages hold the answer. On Yes it
answers from them. On No it searches again, and it abstains when no search is left.
"""

from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType

from pydantic import Field

from sarl.agent import protocol
from sarl.agent.auxiliary import run_auxiliary_prompt
from sarl.agent.episode import Episode, Turn, Verdict
from sarl.agent.loop import Rollout
from sarl.agent.tokenizer import Tokenizer
from sarl.config.settings import MethodSettings, Settings
from sarl.data.scoring import SCORES, is_evidence
from sarl.data.types import Passage, Question
from sarl.methods import support_prompts as prompts
from sarl.methods.base import Method
from sarl.methods.outcomes import is_builtin_outcome
from sarl.methods.score import Credit, SupervisedTargets
from sarl.methods.supervision import build_choice_target
from sarl.methods.support_question import is_small_talk, resolve_follow_up, split_history
from sarl.methods.support_reader import Reader
from sarl.methods.support_rollout import SupportRollout
from sarl.utils.errors import SarlError

# The option indices of the verdict.
YES, NO = range(2)


class SupportSettings(MethodSettings):
    """The settings of `support`."""

    quote_answers: bool = Field(
        True, description="guided mode: an answer quotes a passage; if false, the model writes it"
    )
    max_quotes: int = Field(2, ge=1, description="passages that one answer may quote")
    min_confidence: float = Field(
        0.4, ge=0, le=1, description="the probability of the verdict Yes that an answer needs"
    )
    abstention_reply: str = Field(
        "I could not find that in the documentation.",
        min_length=1,
        description="the reply if no passage holds the answer",
    )
    greeting_reply: str = Field(
        "Ask me anything about the documentation.",
        min_length=1,
        description="the reply to a greeting or to thanks",
    )


class Support(Method):
    settings_class = SupportSettings
    settings: SupportSettings
    defaults = MappingProxyType(
        {
            "instructions": prompts.INSTRUCTIONS,
            "examples": (),
            "outcome": "cover_em",
            "max_searches": 2,
            "top_k": 3,
            "answer_tokens": 96,
            "repeat_passages": False,
            "teacher_steps": 0,
        }
    )
    rollout_class = SupportRollout
    supports_free_mode = False
    can_abstain = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.tools:
            raise SarlError(f"method 'support' only searches, so it cannot use {settings.tools!r}")
        self._quotes = self.settings.quote_answers and settings.mode == "guided"

    async def infer(self, rollout: Rollout) -> None:
        message, _ = split_history(rollout.episode.question)
        if await is_small_talk(rollout, message):
            rollout.episode.turns.append(_abstain(self.settings.greeting_reply))
        else:
            await self._run_episode(rollout, assess_all=False)

    async def explore(self, rollout: Rollout) -> None:
        """Every message is a question, and every passage gets a verdict that can be supervised."""
        await self._run_episode(rollout, assess_all=True)

    def score_answers(self, episode: Episode, question: Question) -> list[float]:
        """Under a built-in outcome, an abstention is correct if the question is unanswerable."""
        outcome = self.settings.outcome
        if is_builtin_outcome(outcome) and (question.unanswerable or episode.abstained):
            return [float(question.unanswerable == episode.abstained) for _ in episode.answers]
        if outcome in SCORES and episode.answers:
            return [SCORES[outcome](episode.plain_answer, question.answers)]
        return super().score_answers(episode, question)

    def reward(self, episode: Episode, question: Question) -> dict[str, float]:
        """The outcome, less up to half of it for citations that are not evidence."""
        outcome, citations = self.outcome(episode, question), episode.citations
        terms = {"outcome": outcome}
        if citations and (question.answers or question.gold_ids):
            wrong_count = sum(not is_evidence(passage, question) for passage in citations)
            terms["wrong_citations"] = -0.5 * outcome * wrong_count / len(citations)
        return terms

    def credits(self, episode: Episode, question: Question) -> list[Credit]:
        """An unanswerable question trains only the verdict: it would reward useless queries."""
        if question.unanswerable:
            return [Credit([], self.get_episode_reward(episode, question))]
        return super().credits(episode, question)

    def lessons(
        self, episode: Episode, question: Question, tokenizer: Tokenizer
    ) -> SupervisedTargets:
        targets = SupervisedTargets()
        for verdict in episode.verdicts:
            if (label := _label_passages(verdict.passages, question)) is not None:
                targets |= build_choice_target(verdict.spans, label)
        return targets

    async def _run_episode(self, rollout: Rollout, assess_all: bool) -> None:
        episode = rollout.episode
        question = await resolve_follow_up(rollout, *split_history(episode.question))
        turn = await self._answer_question(rollout, question, assess_all)
        if not turn.text:
            turn.action = episode.ending = "invalid"
        episode.turns.append(turn)

    async def _answer_question(self, rollout: Rollout, question: str, assess_all: bool) -> Turn:
        assert isinstance(rollout, SupportRollout)
        reader, episode = Reader(rollout, question), rollout.episode
        shown: dict[str, Passage] = {}
        query = question
        while True:
            episode.turns.append(search := Turn("search", query))
            results = await rollout.search(search, query)
            new = {p.id: p for p in results if p.id not in shown and p.text.strip()}
            shown |= new
            if self._quotes:
                answer = await self._quote_if_relevant(reader, [*new.values()], assess_all)
            else:
                answer = await self._write_if_sufficient(reader, [*shown.values()]) if new else None
            if answer:
                return answer
            if not rollout.can_search or rollout.remaining_turns <= 1:
                break
            query = await self._generate_query(rollout, question, [*shown.values()])
        return _abstain(self.settings.abstention_reply, _get_confidence(episode.verdicts))

    async def _quote_if_relevant(
        self, reader: Reader, passages: list[Passage], assess_all: bool
    ) -> Turn | None:
        """A quote must stand alone, so each passage gets its own verdict, in the order of rank."""
        accepted, max_quotes = list[Verdict](), self.settings.max_quotes
        for passage in passages:
            if assess_all or len(accepted) < max_quotes:
                verdict = await reader.assess([passage], prompts.PASSAGE_VERDICT_REQUEST)
                accepted += [verdict] if self._is_accepted(verdict) else []
        if not (accepted := accepted[:max_quotes]):
            return None
        answer = await reader.quote_answer([verdict.passages[0] for verdict in accepted])
        return replace(answer, confidence=_get_confidence(accepted))

    async def _write_if_sufficient(self, reader: Reader, passages: list[Passage]) -> Turn | None:
        """A written answer may combine passages, so they get one verdict together."""
        verdict = await reader.assess(passages, prompts.VERDICT_REQUEST)
        if not self._is_accepted(verdict):
            return None
        return replace(await reader.write_answer(passages), confidence=verdict.probability)

    def _is_accepted(self, verdict: Verdict) -> bool:
        probability = verdict.is_yes if verdict.probability is None else verdict.probability
        return probability >= self.settings.min_confidence

    async def _generate_query(self, rollout: Rollout, question: str, shown: list[Passage]) -> str:
        """A model that can only quote writes poor queries, so its keywords extend `question`."""
        text = question
        if shown and not self._quotes:
            text += f"\nFound so far:\n{protocol.format_passages(shown)}"
        max_tokens = rollout.settings.query_tokens
        query = await run_auxiliary_prompt(rollout, prompts.NEXT_QUERY, text, max_tokens)
        return f"{question} {query}".strip() if self._quotes else query or question


def _get_confidence(verdicts: Sequence[Verdict]) -> float | None:
    return max((v.probability for v in verdicts if v.probability is not None), default=None)


def _abstain(reply: str, confidence: float | None = None) -> Turn:
    return Turn("answer", reply, cited_ids=[], abstained=True, confidence=confidence)


def _label_passages(passages: Sequence[Passage], question: Question) -> int | None:
    """Return the correct verdict on `passages`, or None if the golds do not determine it."""
    if not (question.answers or question.gold_ids or question.unanswerable):
        return None
    if not any(is_evidence(passage, question) for passage in passages):
        return NO
    if question.gold_ids:
        # Another passage may contain the answer by chance, and one of two hops may not suffice.
        return YES if {passage.id for passage in passages}.issuperset(question.gold_ids) else None
    return YES
