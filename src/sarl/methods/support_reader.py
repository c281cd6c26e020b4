"""The model reads passages: its verdict on them, and its answer from them."""

import math
import re
from collections.abc import Sequence

from sarl.agent import protocol
from sarl.agent.citations import cite_passages, format_numbered_passages, parse_cited_answer
from sarl.agent.episode import Turn, Verdict
from sarl.agent.quotes import generate_quote
from sarl.agent.transcript import Transcript
from sarl.data.types import Passage
from sarl.methods import support_prompts as prompts
from sarl.methods.support_rollout import SupportRollout

VERDICTS = ("Yes", "No")
_STATED_VERDICT = re.compile(r"\b(yes|no)\b(?:\D*(\d+(?:\.\d+)?) ?%)?", re.IGNORECASE)


class Reader:
    """Each request runs in a new context of `rollout`: the passages, `question`, the request."""

    def __init__(self, rollout: SupportRollout, question: str) -> None:
        self._rollout, self._question = rollout, question
        self._settings = rollout.settings

    async def assess(self, passages: Sequence[Passage], request: str) -> Verdict:
        """Return, and record in the episode, the model's Yes or No to `request`."""
        if self._settings.mode == "guided":
            context = self._create_context(passages, request)
            # A greedy choice reports its log-probability at temperature 1, in training too.
            is_yes = await context.sample_choice(VERDICTS, temperature_scale=0) == 0
            choice = next(span for span in context.spans if span.source == "model")
            probability = math.exp(choice.logprobs[0])
            verdict = Verdict([*passages], is_yes, probability if is_yes else 1 - probability)
        else:
            context = self._create_context(passages, request + prompts.STATED_CONFIDENCE_REQUEST)
            reply, _ = await context.generate((), self._settings.turn_tokens, temperature_scale=0)
            verdict = Verdict([*passages], *parse_stated_verdict(reply))
        verdict.spans = context.spans
        self._rollout.episode.verdicts.append(verdict)
        return verdict

    async def quote_answer(self, passages: Sequence[Passage]) -> Turn:
        """Return an answer with one quote of each passage, except where two quotes are equal."""
        quotes: dict[str, Passage] = {}
        for passage in passages:
            context = self._create_context([passage], prompts.QUOTE_REQUEST)
            quote = await generate_quote(context, passage.text, self._settings.answer_tokens)
            quotes.setdefault(quote, passage)
        return cite_passages(quotes)

    async def write_answer(self, passages: Sequence[Passage]) -> Turn:
        """If the model's answer cites nothing, ask it for a citation, and append that."""
        settings, context = self._settings, self._create_context(passages, prompts.ANSWER_REQUEST)
        max_tokens = settings.answer_tokens if settings.mode == "guided" else settings.turn_tokens
        text, is_truncated = await self._rollout.generate_answer(context, passages, max_tokens)
        turn = parse_cited_answer(text, passages)
        if turn.text and not turn.cited_ids and (cited := await self._cite(context, passages)):
            turn = cite_passages({turn.text: cited})
        turn.truncated = is_truncated
        return turn

    async def _cite(self, context: Transcript, passages: Sequence[Passage]) -> Passage | None:
        if len(passages) == 1:
            return passages[0]
        delimiters = context.tokenizer.delimiters
        context.append_template_text(
            delimiters.assistant_to_user + prompts.CITATION_REQUEST + delimiters.user_to_assistant
        )
        by_number = {str(number): passage for number, passage in enumerate(passages, 1)}
        if self._settings.mode == "guided":
            return passages[await context.sample_choice([f"[{number}]" for number in by_number])]
        reply, _ = await context.generate((), self._settings.turn_tokens)
        return next((by_number[n] for n in re.findall(r"\d+", reply) if n in by_number), None)

    def _create_context(self, passages: Sequence[Passage], request: str) -> Transcript:
        contexts = self._rollout.episode.auxiliary_contexts
        context = self._rollout.main.create_isolated_context(f"reader {len(contexts)}")
        contexts.append(context.spans)
        delimiters = context.tokenizer.delimiters
        context.append_template_text(
            delimiters.start + self._settings.instructions + delimiters.system_to_user
        )
        context.append_untrusted_text("retriever", protocol.escape_tags(_format_passages(passages)))
        context.append_untrusted_text("user", f"Question: {protocol.escape_tags(self._question)}\n")
        context.append_template_text(request + delimiters.user_to_assistant)
        return context


def parse_stated_verdict(reply: str) -> tuple[bool, float | None]:
    """Return whether `reply` says Yes, and the probability of Yes if it states a confidence.

    A reply with no verdict counts as No.
    """
    if not (match := _STATED_VERDICT.search(reply)):
        return False, None
    is_yes = match[1].lower() == "yes"
    if not (match[2] and 50 <= float(match[2]) <= 100):
        return is_yes, None
    return is_yes, (float(match[2]) if is_yes else 100 - float(match[2])) / 100


def _format_passages(passages: Sequence[Passage]) -> str:
    if len(passages) != 1:
        return f"Passages:\n{format_numbered_passages(passages)}\n\n"
    [passage] = passages
    return f"Passage{f' ({passage.title})' if passage.title else ''}:\n{passage.text}\n\n"
