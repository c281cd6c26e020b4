"""Validate a sampling request, and draw next tokens from log-probabilities."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch

from sarl.agent.sampler import Completion, SamplingRequest, get_finish_reason
from sarl.agent.tokenizer import Tokenizer
from sarl.model.policy import Policy
from sarl.utils.errors import SarlError

# Sampling is already greedy at this temperature. Below it, scaled logits overflow fp32.
MIN_TEMPERATURE = 1e-30


class RunningRequest:
    """A request, and the tokens that have been sampled for it."""

    def __init__(self, request: SamplingRequest) -> None:
        self.request, self._rng = request, random.Random(request.seed)
        self.tokens: list[int] = []
        self.logprobs: list[float] = []

    def draw_uniform(self) -> float:
        """Return a number in (0, 1]. Each request has its own generator, whatever its batch."""
        return 1 - self._rng.random()

    def get_result(self, tokenizer: Tokenizer) -> Completion | SarlError | None:
        """Return the completion or the error that ends the request, or None if it continues."""
        if not self.tokens:
            return None
        if not math.isfinite(self.logprobs[-1]):
            return SarlError("the model's logits are not finite; its weights may be damaged")
        if finish_reason := get_finish_reason(self.tokens, self.request, tokenizer):
            return Completion(self.tokens, self.logprobs, finish_reason)
        if self.request.on_tokens:
            self.request.on_tokens(self.tokens)
        return None


def validate_request(request: SamplingRequest, vocab_size: int, capacity: int) -> None:
    """Raise `SarlError` for a request that would fail or stall the batch that it joins."""
    token_count, max_tokens = len(request.tokens), request.max_tokens
    if not token_count or max_tokens < 1:
        raise SarlError(
            f"a request needs prompt tokens and max_tokens >= 1, got {token_count} and {max_tokens}"
        )
    if token_count + max_tokens > capacity:
        raise SarlError(
            f"a request of {token_count + max_tokens} tokens is larger than the KV cache of "
            f"{capacity} tokens; raise cache_gb"
        )
    token_ids = [*request.tokens, *request.allowed_token_ids]
    for token_id in (min(token_ids), max(token_ids)):
        if not 0 <= token_id < vocab_size:
            raise SarlError(f"token id {token_id} is outside the vocabulary of size {vocab_size}")


def get_logit_temperature(temperature: float) -> float:
    """Return the divisor of the logits. Greedy decoding reports log-probabilities at 1."""
    return max(temperature, MIN_TEMPERATURE) if temperature else 1.0


def sample_next_tokens(
    policy: Policy,
    running: Iterable[RunningRequest],
    hidden: torch.Tensor,
    hidden_rows: Iterable[int],
) -> None:
    """Append one token to each of `running`, from its row of `hidden`, `(rows, hidden_size)`."""
    by_distribution = defaultdict(list)
    for sequence, row in zip(running, hidden_rows, strict=True):
        request = sequence.request
        by_distribution[request.temperature, request.allowed_token_ids].append((sequence, row))
    for (temperature, allowed_token_ids), members in by_distribution.items():
        sequences, member_rows = zip(*members, strict=True)
        distinct_rows, rows = (
            torch.from_numpy(array).to(policy.device)
            for array in np.unique(np.array(member_rows, np.int64), return_inverse=True)
        )
        logprobs = policy.compute_next_token_logprobs(
            hidden[distinct_rows], get_logit_temperature(temperature), allowed_token_ids
        )
        if temperature:
            uniforms = logprobs.new_tensor([sequence.draw_uniform() for sequence in sequences])
            columns = invert_cdf(logprobs.exp().cumsum(-1)[rows], uniforms)
        else:
            columns = logprobs.argmax(-1)[rows]
        samples = columns.tolist(), logprobs[rows, columns].tolist()
        for sequence, column, logprob in zip(sequences, *samples, strict=True):
            sequence.tokens.append(allowed_token_ids[column] if allowed_token_ids else column)
            sequence.logprobs.append(logprob)


def invert_cdf(cumulative: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    """Return the column that each of `uniforms` selects from its row of `cumulative` sums."""
    columns = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:])[:, 0]
    return columns.clamp(max=cumulative.shape[1] - 1)
