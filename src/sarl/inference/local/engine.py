"""Continuous batching over a prefix cache: each step samples one token for each running request."""

import sys

import numpy as np
import torch

from sarl.agent.sampler import SamplingRequest
from sarl.inference.local.base_engine import BaseEngine
from sarl.inference.local.engine_protocol import FORWARD_TOKENS, MAX_PINNED_PREFIXES, StepResults
from sarl.inference.local.kv_cache import PrefixCache
from sarl.inference.local.sampling import RunningRequest, sample_next_tokens
from sarl.model.branches import Branch, Slots, get_common_prefix_length, group_branches
from sarl.model.policy import Policy
from sarl.utils.errors import SarlError


class RunningSequence(RunningRequest):
    def __init__(self, request: SamplingRequest, path: Slots) -> None:
        super().__init__(request)
        self.path = path


class Engine(BaseEngine):
    """An `EngineProtocol`, valid for one version of the weights.

    Args:
        policy: An unsharded model.
        capacity: The size of the KV cache, in tokens.
        max_idle_tokens: Above this many unpinned tokens, the cache evicts instead of growing.
        prefill_chunk_tokens: The most prompt tokens of one request that a step computes.
    """

    max_running_requests = sys.maxsize

    def __init__(
        self,
        policy: Policy,
        capacity: int,
        max_idle_tokens: int | None = None,
        prefill_chunk_tokens: int | None = None,
    ) -> None:
        assert policy.path.packed
        super().__init__(policy, capacity)
        self._prefill_chunk_tokens = prefill_chunk_tokens or capacity
        self.cache = PrefixCache(policy, capacity, max_idle_tokens)
        self._running: dict[int, RunningSequence] = {}
        self._pinned_prefixes: dict[int, list[Slots]] = {}

    @torch.inference_mode()
    def step(self) -> StepResults:
        self._advance()
        results = self._take_rejected()
        for episode_id, sequence in list(self._running.items()):
            if (result := sequence.get_result(self.policy.tokenizer)) is None:
                continue
            results[episode_id] = result
            if isinstance(result, SarlError):
                self.release(episode_id)
            else:
                self._keep_pinned(episode_id, self._running.pop(episode_id).path)
        return results

    def release(self, episode_id: int) -> None:
        super().release(episode_id)
        if sequence := self._running.pop(episode_id, None):
            self.cache.release(sequence.path)
        self._unpin_prefixes(episode_id)

    def _advance(self) -> None:
        """Admit waiting requests, and append a token to each running one."""
        branches = self._schedule_decode() + self._schedule_prefill()
        for batch in group_branches(branches, FORWARD_TOKENS):
            slots = np.concatenate([branch.path[branch.start :] for branch in batch])
            self.cache.hidden[slots] = self.policy.forward(batch, self.cache.get_tensors())
        running = self._running.values()
        sample_next_tokens(self.policy, running, self.cache.hidden, [s.path[-1] for s in running])

    def _unpin_prefixes(self, episode_id: int) -> None:
        for path in self._pinned_prefixes.pop(episode_id, []):
            self.cache.release(path)

    def _keep_pinned(self, episode_id: int, path: Slots) -> None:
        """Keep the pinned `path` for the episode's next request, and unpin its own prefixes."""
        other_paths = []
        for prefix in self._pinned_prefixes.get(episode_id, []):
            if get_common_prefix_length(prefix, path) == len(prefix):
                self.cache.release(prefix)
            else:
                other_paths.append(prefix)
        if len(other_paths) == MAX_PINNED_PREFIXES:
            self.cache.release(other_paths.pop(0))
        self._pinned_prefixes[episode_id] = [*other_paths, path]

    def _schedule_decode(self) -> list[Branch]:
        branches = []
        # In this order, sequences with a common prefix are adjacent and share an attention block.
        for sequence in sorted(self._running.values(), key=lambda s: s.path.tobytes()):
            last_token = sequence.tokens[-1:]
            cached = self.cache.match(last_token, parent_slot=int(sequence.path[-1]))
            if len(cached):
                self.cache.pin(cached)
                sequence.path = np.concatenate([sequence.path, cached])
            else:
                sequence.path = self.cache.extend(sequence.path, last_token)
                branches.append(Branch(last_token, sequence.path))
        return branches

    def _schedule_prefill(self) -> list[Branch]:
        branches: list[Branch] = []
        reserved = sum(s.request.max_tokens - len(s.tokens) for s in self._running.values())
        for episode_id, request in sorted(self._waiting.items()):
            if len(self._running) == self.max_running_requests:
                break
            cached = self.cache.match(request.tokens)
            uncached = request.tokens[len(cached) :]
            reserved += len(uncached) + request.max_tokens
            if not self._preempt(episode_id, cached, reserved, bool(self._running or branches)):
                break
            chunk = uncached[: self._prefill_chunk_tokens]
            reserved -= len(chunk)
            self.cache.pin(cached)
            path = self.cache.extend(cached, chunk)
            branches += Branch(chunk, path).split_into_chunks(FORWARD_TOKENS)
            if len(chunk) < len(uncached):
                self._keep_pinned(episode_id, path)
            else:
                self._running[episode_id] = RunningSequence(request, path)
                del self._waiting[episode_id]
        return branches

    def _preempt(self, episode_id: int, cached: Slots, slot_count: int, can_wait: bool) -> bool:
        """Unpin prefixes, highest id first, until `cached` and `slot_count` more slots fit.

        If `can_wait`, return False instead of unpinning for an id of `episode_id` or lower.
        """
        while self.cache.count_unpinned(cached) + slot_count > self.cache.unpinned_count:
            highest_id = max(self._pinned_prefixes, default=-1)
            if highest_id <= episode_id and can_wait:
                return False
            assert self._pinned_prefixes, "a validated request fits an empty cache"
            self._unpin_prefixes(highest_id)
        return True
