"""The general path's engine: the model's own cache, one prefill at a time, and padded decoding."""

import math

import torch

from sarl.agent.sampler import SamplingRequest
from sarl.inference.local.base_engine import BaseEngine
from sarl.inference.local.engine_protocol import FORWARD_TOKENS, StepResults
from sarl.inference.local.kv_cache import get_bytes_per_token
from sarl.inference.local.sampling import RunningRequest, sample_next_tokens
from sarl.inference.local.snapshots import SnapshotCache
from sarl.model.native_cache import CachedModel, ModelState, merge_states
from sarl.model.policy import Policy

# A shorter common prefix is cheaper to recompute than to stop at and copy.
MIN_BRANCH_TOKENS = 16
# A server keeps at least this many unpinned recurrent states, however large they are.
MIN_IDLE_STATES = 8


class GeneralEngine(BaseEngine):
    """An `EngineProtocol` with the arguments of `Engine`.

    Running sequences and snapshots together get the bytes that `capacity` tokens stand for.
    """

    def __init__(
        self,
        policy: Policy,
        capacity: int,
        max_idle_tokens: int | None = None,
        prefill_chunk_tokens: int | None = None,
    ) -> None:
        super().__init__(policy, capacity)
        support = policy.path.cache_support
        self._model = CachedModel(policy.text_model, policy.device, support)
        self._prefill_chunk_tokens = (support.can_extend and prefill_chunk_tokens) or capacity
        self._token_bytes: float = get_bytes_per_token(policy.config, policy.dtype)
        self._max_bytes = capacity * self._token_bytes
        self._max_idle_bytes = (max_idle_tokens or math.inf) * self._token_bytes
        # The size of a sequence's recurrent state. It and `_token_bytes` are measured in prefill.
        self._fixed_bytes = 0
        self.snapshots = SnapshotCache()
        self._prefilling: dict[int, ModelState] = {}
        self._running: dict[int, RunningRequest] = {}
        self._batches: dict[tuple[int, ...], ModelState] = {}
        """The states of the running requests, by their episode ids."""

    @torch.inference_mode()
    def step(self) -> StepResults:
        self._decode()
        for episode_id, request in sorted(self._waiting.items()):
            if not self._can_admit(episode_id, request):
                break
            self._prefill(episode_id, request)
        self.policy.tokens_computed += self._model.tokens_computed
        self._model.tokens_computed = 0
        results = self._take_rejected()
        if self._batches:
            results |= self._sample()
        return results

    @torch.inference_mode()
    def release(self, episode_id: int) -> None:
        super().release(episode_id)
        for table in (self._prefilling, self._running):
            table.pop(episode_id, None)
        self._remove_from_batches({episode_id})
        self.snapshots.unpin(episode_id)

    def _decode(self) -> None:
        if self._model.support.can_batch and len(self._batches) > 1:
            states = [row for batch in self._batches.values() for row in batch.split()]
            self._batches = {sum(self._batches, ()): merge_states(states)}
            del states
        for ids, state in self._batches.items():
            last_tokens = [self._running[episode_id].tokens[-1:] for episode_id in ids]
            self._batches[ids] = self._model.advance(state, last_tokens)

    def _sample(self) -> StepResults:
        running = [self._running[episode_id] for ids in self._batches for episode_id in ids]
        hidden = torch.cat([state.hidden for state in self._batches.values()])
        sample_next_tokens(self.policy, running, hidden, range(len(running)))
        results: StepResults = {}
        for episode_id, sequence in list(self._running.items()):
            if (result := sequence.get_result(self.policy.tokenizer)) is not None:
                results[episode_id] = result
                del self._running[episode_id]
        for episode_id, state in self._remove_from_batches(set(results)).items():
            self._store(state, episode_id)
        return results

    def _remove_from_batches(self, episode_ids: set[int]) -> dict[int, ModelState]:
        """Return the states of `episode_ids`. The next step merges the rest of their batches."""
        removed = {}
        for ids in [ids for ids in self._batches if not episode_ids.isdisjoint(ids)]:
            for episode_id, state in zip(ids, self._batches.pop(ids).split(), strict=True):
                if episode_id in episode_ids:
                    removed[episode_id] = state
                else:
                    self._batches[(episode_id,)] = state
        return removed

    def _estimate_running_bytes(self, *new_requests: SamplingRequest) -> float:
        """Return the size of one padded batch of all admitted requests, and of its next copy."""
        requests = [sequence.request for sequence in self._running.values()]
        requests += [*map(self._waiting.__getitem__, self._prefilling), *new_requests]
        width = max((len(r.tokens) + r.max_tokens for r in requests), default=0)
        return 2 * len(requests) * (width * self._token_bytes + self._fixed_bytes)

    def _can_admit(self, episode_id: int, request: SamplingRequest) -> bool:
        if episode_id in self._prefilling or not (self._running or self._prefilling):
            return True
        pinned_bytes = self.snapshots.count_pinned_bytes(episode_id)
        return self._estimate_running_bytes(request) + pinned_bytes <= self._max_bytes

    def _prefill(self, episode_id: int, request: SamplingRequest) -> None:
        tokens = request.tokens
        state = self._prefilling.pop(episode_id, None) or self.snapshots.copy_longest_prefix(tokens)
        start = len(state.sequences[0]) if state else 0
        end = min(len(tokens), start + self._prefill_chunk_tokens)
        stops, branch_point = {end}, self.snapshots.get_shared_length(tokens)
        if self._model.support.can_extend:
            stops.update(range(start + FORWARD_TOKENS, end, FORWARD_TOKENS))
            if start + MIN_BRANCH_TOKENS <= branch_point < end:
                stops.add(branch_point)
        for stop in sorted(stops - {start}):
            state, start = self._model.advance(state, [list(tokens[start:stop])]), stop
            if stop == branch_point:
                self._store(state)
        assert state
        if end < len(tokens):
            self._prefilling[episode_id] = state
            return
        token_bytes, self._fixed_bytes = state.count_bytes()
        self._token_bytes = max(self._token_bytes, token_bytes / len(tokens))
        self._running[episode_id] = RunningRequest(self._waiting.pop(episode_id))
        self._batches[(episode_id,)] = state
        self._store(state, episode_id)

    def _store(self, state: ModelState, episode_id: int | None = None) -> None:
        self.snapshots.store(state, episode_id)
        max_idle_bytes = self._max_idle_bytes + MIN_IDLE_STATES * self._fixed_bytes
        self.snapshots.evict(self._max_bytes - self._estimate_running_bytes(), max_idle_bytes)
