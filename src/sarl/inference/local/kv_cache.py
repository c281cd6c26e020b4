"""The KV cache: a token trie over a bounded pool of slots, one slot for each token."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sarl.config.settings import Settings
from sarl.model.architecture import get_max_positions, get_text_config
from sarl.model.branches import Slots
from sarl.model.packed import get_token_shape
from sarl.model.policy import Policy
from sarl.utils.errors import SarlError

DEFAULT_GB = 2
# On a GPU the default is this fraction of the free memory, up to this many whole contexts.
_FREE_MEMORY_FRACTION, _MAX_CONTEXTS = 0.5, 128
_ROOT = -1


def get_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    config = get_text_config(config)
    return (math.prod(get_token_shape(config)) + int(config.hidden_size)) * dtype.itemsize


def get_cache_capacity(
    config: Any, dtype: torch.dtype, settings: Settings, free_gpu_bytes: int = 0
) -> int:
    """Return how many tokens fit `cache_gb`. Raise `SarlError` if one full context does not."""
    token_gb = get_bytes_per_token(config, dtype) / 1e9
    context: int = min(settings.max_context, get_max_positions(config))
    if settings.cache_gb is None:
        if not free_gpu_bytes:
            return max(context, int(DEFAULT_GB / token_gb))
        token_count = int(_FREE_MEMORY_FRACTION * free_gpu_bytes / 1e9 / token_gb)
        return min(max(context, token_count), _MAX_CONTEXTS * context)
    if settings.cache_gb < context * token_gb:
        raise SarlError(
            f"cache_gb = {settings.cache_gb:g} cannot hold one episode of {context} tokens, which "
            f"needs {context * token_gb:.3g} GB; raise cache_gb or lower max_context"
        )
    return int(settings.cache_gb / token_gb)


class PrefixCache:
    """Valid for one version of the weights. Unpinned slots are evicted in LRU order."""

    def __init__(self, policy: Policy, capacity: int, max_idle_tokens: int | None = None) -> None:
        """Beyond `max_idle_tokens` unpinned tokens, slots are reused before the pool grows."""
        self._max_idle_tokens = max_idle_tokens or capacity
        layers, heads, head_dim = get_token_shape(policy.config)
        device, dtype = policy.device, policy.dtype
        # CUDA graphs need tensors at fixed addresses, and one extra slot for padding.
        self.padding_slot = capacity
        shape = heads, (capacity + 1) * policy.uses_triton, head_dim
        self._layer_tensors = [
            torch.empty(shape, device=device, dtype=dtype) for _ in range(layers)
        ]
        # Kept so that a request whose every token is cached needs no forward pass.
        self.hidden = torch.empty(capacity + 1, policy.head.in_features, device=device, dtype=dtype)
        self.unpinned_count = capacity
        self._children: dict[tuple[int, int], int] = {}
        self._edges: list[tuple[int, int]] = []
        self._free_slots: list[int] = []
        self._pin_counts = np.zeros(capacity, np.int32)
        self._depth = np.zeros(capacity, np.int32)
        self._last_used = np.zeros(capacity, np.int64)
        self._clock = 0

    def get_tensors(self) -> list[torch.Tensor]:
        """Return each layer's `(heads, slots, head_dim)` tensor, grown to the slots in use."""
        heads, size, head_dim = self._layer_tensors[0].shape
        if size < len(self._edges):
            new_size = min(3 * len(self._edges) // 2, len(self._pin_counts))
            for layer, old_tensor in enumerate(self._layer_tensors):
                self._layer_tensors[layer] = old_tensor.new_empty(heads, new_size, head_dim)
                self._layer_tensors[layer][:, :size] = old_tensor
        return self._layer_tensors

    def match(self, tokens: Sequence[int], parent_slot: int = _ROOT) -> Slots:
        """Return the slots of the longest cached prefix of `tokens` that follows `parent_slot`."""
        path = []
        for token in tokens:
            slot = self._children.get((parent_slot, token))
            if slot is None:
                break
            path.append(parent_slot := slot)
        return np.array(path, np.int64)

    def count_unpinned(self, slots: Slots) -> int:
        return int(np.count_nonzero(self._pin_counts[slots] == 0))

    def pin(self, slots: Slots) -> None:
        self.unpinned_count -= self.count_unpinned(slots)
        self._pin_counts[slots] += 1

    def release(self, path: Slots) -> None:
        self._clock += 1
        self._last_used[path] = self._clock
        self._pin_counts[path] -= 1
        self.unpinned_count += self.count_unpinned(path)

    def extend(self, path: Slots, tokens: Sequence[int]) -> Slots:
        """Return the pinned `path` plus new pinned slots for `tokens`, which the caller fills."""
        parent, slots = int(path[-1]) if len(path) else _ROOT, self.reserve_slots(len(tokens))
        for slot, token in zip(slots, tokens, strict=True):
            self._edges[slot] = edge = parent, token
            self._children[edge] = parent = slot
        path = np.concatenate([path, np.array(slots, np.int64)])
        self._depth[path] = np.arange(len(path))
        return path

    def reserve_slots(self, count: int) -> list[int]:
        """Return pinned slots that are not in the trie yet. `insert_slot` adds one to it."""
        slots: list[int] = []
        while len(slots) < count:
            allocated = self._allocate_slots(count - len(slots))
            self._pin_counts[allocated] = 1
            self.unpinned_count -= len(allocated)
            slots += allocated
        return slots

    def insert_slot(self, parent_slot: int, token: int, slot: int) -> int:
        """Return the pinned slot of `token` after `parent_slot`: the cached one, or else `slot`."""
        edge = parent_slot, token
        if (cached_slot := self._children.setdefault(edge, slot)) == slot:
            self._edges[slot] = edge
            self._depth[slot] = self._depth[parent_slot] + 1
        else:
            self._pin_counts[slot] = 0
            self._free_slots.append(slot)
            self.unpinned_count += 1
            self.pin(np.array([cached_slot]))
        return cached_slot

    def _allocate_slots(self, max_count: int) -> list[int]:
        unallocated = len(self._pin_counts) - len(self._edges)
        idle_count = self.unpinned_count - unallocated
        if unallocated and not self._free_slots and idle_count <= self._max_idle_tokens:
            start = len(self._edges)
            self._edges += [(_ROOT, _ROOT)] * min(max_count, unallocated)
            return list(range(start, len(self._edges)))
        if not self._free_slots:
            self._evict()
        assert self._free_slots, "the engine admits only requests that fit"
        return [self._free_slots.pop() for _ in range(min(max_count, len(self._free_slots)))]

    def _evict(self) -> None:
        # A parent is used no earlier than its child, so this order never orphans a slot.
        idle_slots = np.flatnonzero(self._pin_counts[: len(self._edges)] == 0)
        order = np.lexsort((-self._depth[idle_slots], self._last_used[idle_slots]))
        self._free_slots = idle_slots[order[: 1 + len(self._pin_counts) // 64]].tolist()
        for slot in self._free_slots:
            del self._children[self._edges[slot]]
