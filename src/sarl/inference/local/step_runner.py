"""One engine step on a GPU: the forward pass and sampling, queued without waiting for either."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sarl.inference.local.cuda_graphs import CudaGraphRunner
from sarl.inference.local.kv_cache import PrefixCache
from sarl.inference.local.sampling import RunningRequest, get_logit_temperature, invert_cdf
from sarl.model.branches import Branch, flatten_branches, group_branches
from sarl.model.device import Download, upload_array
from sarl.model.kernels.attention import TreeBatch
from sarl.model.kernels.paged import TILE_FIELD_COUNT, TILE_SIZE, PagedMetadata, plan_tiles
from sarl.model.policy import Policy

MAX_SAMPLED_ROWS = 128
# A step is padded to one of these token counts and replayed as a CUDA graph. A larger one runs
# eagerly: its kernels take longer than their launches.
GRAPH_TOKENS = (16, 64, 128, 256, 512, 1024)
EAGER_FORWARD_TOKENS = 4096
_MIN_GRAPH_KEYS = 1 << 19


class StepRunner:
    """The sampled tokens stay on the device. In the next step, token `~row` is that of `row`."""

    def __init__(self, policy: Policy, cache: PrefixCache) -> None:
        assert policy.path.packed
        self._policy, self._packed, self._cache = policy, policy.path.packed, cache
        self._sampled_tokens = torch.zeros(MAX_SAMPLED_ROWS, dtype=torch.long, device=policy.device)
        self._graphs = CudaGraphRunner(policy.device) if policy.path.supports_cuda_graphs else None

    def launch(
        self, branches: list[Branch], requests: Sequence[RunningRequest], last_slots: Sequence[int]
    ) -> Download:
        """Compute `branches`, then draw a token for each of `requests` after its last slot.

        Returns:
            The tokens and their log-probabilities, one row for each request.
        """
        if check_interrupt := self._policy.check_interrupt:
            check_interrupt()
        token_count = sum(len(branch.tokens) for branch in branches)
        self._policy.tokens_computed += token_count
        temperatures = [get_logit_temperature(r.request.temperature) for r in requests]
        uniforms = [r.draw_uniform() if r.request.temperature else 0 for r in requests]
        rows = [np.array(last_slots, np.int64), *np.array([temperatures, uniforms], np.float32)]
        if self._graphs and 0 < token_count <= GRAPH_TOKENS[-1]:
            size = next(size for size in GRAPH_TOKENS if size >= max(token_count, len(requests)))
            outputs = self._graphs.run(self._run_step, *self._pad_step(branches, rows, size))
        else:
            for batch in group_branches(branches, EAGER_FORWARD_TOKENS):
                self._run_forward(*self._upload(self._plan_forward(batch)))
            outputs = self._sample(*self._upload(rows))
        tokens, logprobs = (output[: len(requests)] for output in outputs)
        self._resample_constrained(requests, rows, tokens, logprobs)
        self._sampled_tokens[: len(requests)] = tokens
        return Download(tokens, logprobs)

    def _upload(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        return [upload_array(array, self._policy.device) for array in arrays]

    def _plan_forward(self, branches: list[Branch]) -> list[NDArray[Any]]:
        """Return the arguments of `_run_forward`."""
        tiles = plan_tiles(branches, self._packed.group_size, needs_gradient=False)
        return [*flatten_branches(branches), *tiles]

    def _pad_step(
        self, branches: list[Branch], rows: list[NDArray[Any]], size: int
    ) -> tuple[list[NDArray[Any]], list[int]]:
        """Return the arguments of `_run_step` for `size` tokens, and the graph's input sizes."""
        tokens, positions, slots, key_slots, tiles = self._plan_forward(branches)
        # A branch has at most one partial tile, and no token adds more than a whole one.
        group_size, row_count = self._packed.group_size, min(size, MAX_SAMPLED_ROWS)
        tile_count = size * group_size // TILE_SIZE + size
        arrays = [
            *(_pad(tokens, size), _pad(positions, size)),
            _pad(slots, size, self._cache.padding_slot),
            *(key_slots, _pad(tiles, tile_count * TILE_FIELD_COUNT)),
            *rows,
        ]
        key_count = max(_MIN_GRAPH_KEYS, 1 << (len(key_slots) - 1).bit_length())
        return arrays, [*[size] * 3, key_count, len(arrays[4]), *[row_count] * 3]

    def _run_step(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        self._run_forward(*inputs[:5])
        return self._sample(*inputs[5:])

    def _run_forward(self, *inputs: Tensor) -> None:
        tokens, positions, slots, key_slots, tiles = inputs
        tokens = torch.where(tokens < 0, self._sampled_tokens[(~tokens).clamp(min=0)], tokens)
        metadata, packed = PagedMetadata(key_slots, tiles), self._packed
        tree = TreeBatch(metadata, slots, self._cache.get_tensors(), packed.windows)
        hidden = packed.run(self._policy.backbone, tokens, positions, tree)
        self._cache.hidden.index_copy_(0, slots, hidden)

    def _sample(
        self, *rows: Tensor, allowed_token_ids: tuple[int, ...] = ()
    ) -> tuple[Tensor, Tensor]:
        """Return each row's column and its log-probability. A uniform of 0 means greedy."""
        slots, temperatures, uniforms = rows
        logprobs = self._policy.compute_next_token_logprobs(
            self._cache.hidden.index_select(0, slots), temperatures[:, None], allowed_token_ids
        )
        drawn = invert_cdf(logprobs.exp().cumsum(-1), uniforms)
        columns = torch.where(uniforms > 0, drawn, logprobs.argmax(-1))
        return columns, logprobs.gather(1, columns[:, None])[:, 0]

    def _resample_constrained(
        self,
        requests: Sequence[RunningRequest],
        rows: list[NDArray[Any]],
        tokens: Tensor,
        logprobs: Tensor,
    ) -> None:
        """Overwrite the samples of requests with `allowed_token_ids`, whose shapes vary."""
        indices_by_ids = defaultdict(list)
        for index, running in enumerate(requests):
            if allowed_token_ids := running.request.allowed_token_ids:
                indices_by_ids[allowed_token_ids].append(index)
        for allowed_token_ids, indices in indices_by_ids.items():
            arrays = np.array(allowed_token_ids), np.array(indices), *(r[indices] for r in rows)
            token_ids, targets, *inputs = self._upload(arrays)
            columns, column_logprobs = self._sample(*inputs, allowed_token_ids=allowed_token_ids)
            tokens.index_copy_(0, targets, token_ids[columns])
            logprobs.index_copy_(0, targets, column_logprobs)


def _pad(array: NDArray[Any], size: int, value: int = 0) -> NDArray[Any]:
    return np.concatenate([array, np.full(size - len(array), value, array.dtype)])
