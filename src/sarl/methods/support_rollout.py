"""The rollout of the method `support`, and the streaming of its written answers."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sarl.agent.citations import parse_answer_prefix
from sarl.agent.loop import Rollout
from sarl.agent.sampler import Completion, Sampler, SamplingRequest
from sarl.agent.transcript import Transcript
from sarl.data.types import Passage


class SupportRollout(Rollout):
    """Its main context is never sampled: each request to the model has a context of its own."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.episode.is_grounded = True
        self._default_on_answer = self.on_answer

    async def generate_answer(
        self, context: Transcript, passages: Sequence[Passage], max_tokens: int
    ) -> tuple[str, bool]:
        """Return an answer that cites `passages`, and whether it is truncated.

        If a server has set `on_answer`, that receives each prefix of the answer.
        """
        sampler, loop = context.sampler, asyncio.get_running_loop()

        def on_tokens(tokens: list[int]) -> None:
            if prefix := parse_answer_prefix(context.tokenizer.decode(tokens), passages):
                loop.call_soon_threadsafe(self.on_answer, prefix)

        if self.on_answer is not self._default_on_answer:
            context.sampler = _StreamingSampler(sampler, on_tokens)
        text, finish_reason = await context.generate((), max_tokens)
        context.sampler = sampler
        return text, finish_reason == "length"


@dataclass
class _StreamingSampler:
    sampler: Sampler
    on_tokens: Callable[[list[int]], None]

    async def sample(self, request: SamplingRequest) -> Completion:
        return await self.sampler.sample(replace(request, on_tokens=self.on_tokens))
