"""Extract the answer's text from an episode's tokens while they are sampled."""

import asyncio
import re
from dataclasses import replace
from itertools import takewhile

from sarl.agent import protocol
from sarl.agent.loop import Rollout
from sarl.agent.sampler import Completion, Sampler, SamplingRequest

_COMMENTARY = re.compile(r"<(think|refine|judge)>.*?(?:</\1>|\Z)", re.DOTALL)
# What ends an answer, or may once more tokens follow.
_ANSWER_END = re.compile(rf"</|{protocol.TAG_START.pattern}|<\w*\Z", re.IGNORECASE)
# Whitespace or an incomplete character, which the end of an answer loses.
_UNSTABLE_SUFFIX = re.compile(r"(?<![\s\ufffd])[\s\ufffd]++\Z")


class AnswerStreamingSampler:
    """Wraps the sampler of `rollout.main`, and passes each answer prefix to `rollout.on_answer`."""

    def __init__(self, sampler: Sampler, rollout: Rollout) -> None:
        self._sampler, self._rollout = sampler, rollout

    async def sample(self, request: SamplingRequest) -> Completion:
        turn_start, loop = self._get_turn_start(request), asyncio.get_running_loop()
        if turn_start is None:
            return await self._sampler.sample(request)

        def on_tokens(tokens: list[int]) -> None:
            loop.call_soon_threadsafe(self._report_answer, turn_start, list(tokens))

        return await self._sampler.sample(replace(request, on_tokens=on_tokens))

    def _get_turn_start(self, request: SamplingRequest) -> str | None:
        """Return the turn's text before `request`, or None if `request` cannot hold the answer."""
        main, renderer = self._rollout.main, self._rollout.renderer
        if request.allowed_token_ids or request.tokens != main.tokens:
            return None
        if self._rollout.settings.mode == "guided":
            opening = renderer.get_opening("answer")
            is_open = main.tokenizer.decode(main.tokens[-len(opening) :], False).endswith(opening)
            return opening if is_open else None
        # A stop string inside a thought splits a turn into several requests.
        spans = list(takewhile(lambda span: span.source == "model", reversed(main.spans)))
        tokens = [token for span in reversed(spans) for token in span.tokens]
        return renderer.delimiters.open_thought + main.tokenizer.decode(tokens)

    def _report_answer(self, turn_start: str, tokens: list[int]) -> None:
        rollout = self._rollout
        text = _COMMENTARY.sub("<\\1>", turn_start + rollout.main.tokenizer.decode(tokens))
        answer = text.partition(rollout.renderer.get_opening("answer"))[2]
        if prefix := _UNSTABLE_SUFFIX.sub("", _ANSWER_END.split(answer, maxsplit=1)[0]).lstrip():
            rollout.on_answer(prefix)
