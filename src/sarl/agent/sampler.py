"""The `Sampler` protocol, which is an episode's only interface to a model."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from sarl.agent.tokenizer import Tokenizer

FinishReason = Literal["stop", "end", "length"]


@dataclass(frozen=True)
class SamplingRequest:
    tokens: list[int]
    max_tokens: int
    temperature: float
    seed: int
    stop: tuple[str, ...] = ()
    allowed_token_ids: tuple[int, ...] = ()
    """If not empty, sampling and log-probabilities are restricted to these ids."""
    on_tokens: Callable[[list[int]], None] | None = field(default=None, compare=False, repr=False)
    """A backend that streams calls this, from any thread, with all tokens sampled so far."""


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    """Includes the whole token that completed a stop string or ended the message."""
    logprobs: list[float]
    finish_reason: FinishReason
    usage: tuple[int, int] | None = None
    """The prompt and completion token counts that an endpoint reported."""


def get_finish_reason(
    tokens: list[int], request: SamplingRequest, tokenizer: Tokenizer
) -> FinishReason | None:
    """Return why the last of the sampled `tokens` finishes `request`, or None if it does not."""
    if tokens[-1] in tokenizer.end_ids:
        return "end"
    if request.stop:
        # A token is at least one byte, so a new stop string lies within this many tokens.
        window_size = max(len(stop.encode()) for stop in request.stop)
        suffix = tokenizer.decode(tokens[-window_size:], skip_special_tokens=False)
        if any(stop in suffix for stop in request.stop):
            return "stop"
    return "length" if len(tokens) == request.max_tokens else None


class Sampler(Protocol):
    async def sample(self, request: SamplingRequest) -> Completion:
        """Continue `request.tokens`. An episode has at most one request in flight."""


type Job[T] = Callable[[Sampler], Coroutine[Any, Any, T]]
