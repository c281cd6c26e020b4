"""Attention on a GPU: plan the tiles of a batch, and launch the Triton kernels as torch operators.

Triton is imported at the first launch, since only torch's CUDA builds include it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sarl.model.branches import Branch

TILE_SIZE, TILE_FIELD_COUNT = 64, 5
# Larger than any context, and safe to add to a position in int32.
_NO_WINDOW = 1 << 30


class PagedMetadata(NamedTuple):
    """Flat int32 tensors.

    A tile has five fields: its branch's offset in the batch and token count, its branch's offset in
    `key_slots` and path length, and the first of the `TILE_SIZE` query rows or keys that it covers.
    """

    key_slots: Tensor
    """The paths of all branches, concatenated."""
    query_tiles: Tensor
    """Without gradients, it may be padded with zeros."""
    key_tiles: Tensor | None = None
    """Only the backward pass needs them."""


def has_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the Triton kernels support `device` and `dtype`."""
    is_supported = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_supported and dtype == torch.bfloat16


def plan_tiles(
    branches: Sequence[Branch], group_size: int, needs_gradient: bool
) -> list[NDArray[np.int32]]:
    """Return the fields of a `PagedMetadata`, for `group_size` query heads to a KV head."""
    query_counts, key_counts = np.array([(len(b.tokens), len(b.path)) for b in branches]).T
    query_starts, key_starts = (np.cumsum(counts) - counts for counts in (query_counts, key_counts))
    fields = np.stack([query_starts, query_counts, key_starts, key_counts], 1)
    arrays = [
        np.concatenate([branch.path for branch in branches], dtype=np.int32),
        _split_into_tiles(fields, query_counts * group_size).ravel(),
    ]
    if needs_gradient:
        key_tiles = _split_into_tiles(fields, key_counts)
        # Early keys have the most queries. Starting them first balances the load.
        arrays.append(key_tiles[np.argsort(key_tiles[:, -1], kind="stable")].ravel())
    return arrays


def _split_into_tiles(fields: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.int32]:
    counts = -(-sizes // TILE_SIZE)
    indices = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.column_stack([np.repeat(fields, counts, 0), indices * TILE_SIZE]).astype(np.int32)


def paged_attention(
    query: Tensor, key_values: Tensor, metadata: PagedMetadata, scaling: float, window: int | None
) -> Tensor:
    """Return the attention output, with the shape of `query`.

    Args:
        query: [token_count, heads, head_dim].
        key_values: [2 * kv_heads, slot_count, head_dim], keys first.
        window: How many keys a query attends to, counting its own. None means all.
    """
    output: Tensor = _run_forward(
        query.contiguous(), key_values.contiguous(), *metadata, scaling, window or _NO_WINDOW
    )[0]
    return output


def get_launch_options(
    kernel_name: str, heads: int, kv_heads: int, head_dim: int
) -> dict[str, int]:
    """Return a kernel's compile-time arguments. They fit the 99 KB of shared memory of sm_86."""
    block_dim = max(16, 1 << (head_dim - 1).bit_length())
    is_wide, is_forward = block_dim > 128, kernel_name == "compute_output"
    return {
        **{"KV_HEADS": kv_heads, "GROUP_SIZE": heads // kv_heads, "HEAD_DIM": head_dim},
        **{"BLOCK_DIM": block_dim, "TILE_SIZE": TILE_SIZE},
        "STEP": (64 if is_forward else 32) // (2 if is_wide else 1),
        "enable_fp_fusion": True,
        "num_warps": 8 if is_wide else 4,
        "num_stages": 2 if is_wide else 3,
    }


def _launch(
    kernel_name: str, tensors: Sequence[Tensor], tiles: Tensor, scaling: float, window: int
) -> None:
    """`tensors` are the kernel's arguments before `tiles`."""
    from sarl.model.kernels import triton_attention

    query, key_values, *_ = tensors
    kv_heads, (_, slot_count, head_dim) = len(key_values) // 2, key_values.shape
    options = get_launch_options(kernel_name, query.shape[1], kv_heads, head_dim)
    kernel = getattr(triton_attention, kernel_name)[len(tiles) // TILE_FIELD_COUNT * kv_heads,]
    with torch.cuda.device_of(query):
        kernel(*tensors, tiles, slot_count, scaling, window, **options)


@torch.library.custom_op("sarl::paged_attention", mutates_args=())
def _run_forward(
    query: Tensor,
    key_values: Tensor,
    key_slots: Tensor,
    query_tiles: Tensor,
    key_tiles: Tensor | None,
    scaling: float,
    window: int,
) -> tuple[Tensor, Tensor]:
    outputs = _allocate_outputs(query)
    tensors = query.contiguous(), key_values.contiguous(), *outputs, key_slots
    _launch("compute_output", tensors, query_tiles, scaling, window)
    return outputs


@torch.library.custom_op("sarl::paged_attention_backward", mutates_args=())
def _run_backward(
    query: Tensor,
    key_values: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    key_slots: Tensor,
    query_tiles: Tensor,
    key_tiles: Tensor,
    d_output: Tensor,
    scaling: float,
    window: int,
) -> tuple[Tensor, Tensor]:
    d_query, d_key_values = _allocate_gradients(query, key_values)
    inputs, d_output = (query.contiguous(), key_values.contiguous()), d_output.contiguous()
    output_dots = torch.empty_like(logsumexp)
    tensors = [*inputs, output, logsumexp, d_output, d_query, output_dots, key_slots]
    _launch("compute_query_gradient", tensors, query_tiles, scaling, window)
    tensors = [*inputs, logsumexp, d_output, output_dots, d_key_values, key_slots]
    _launch("accumulate_key_value_gradient", tensors, key_tiles, scaling, window)
    return d_query, d_key_values


def _allocate_outputs(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


def _allocate_gradients(query: Tensor, key_values: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    # In bf16, the sum over branches would lose most of a shared prompt's gradient.
    return query.new_empty(query.shape), key_values.new_zeros(key_values.shape, dtype=torch.float32)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key_values, *metadata, ctx.scaling, ctx.window = inputs
    ctx.save_for_backward(query, key_values, *output, *metadata)


def _compute_gradients(ctx: Any, d_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    d_query, d_key_values = _run_backward(*ctx.saved_tensors, d_output, ctx.scaling, ctx.window)
    return d_query, d_key_values.to(d_query.dtype), *[None] * 5


_run_forward.register_fake(_allocate_outputs)
_run_backward.register_fake(_allocate_gradients)
_run_forward.register_autograd(_compute_gradients, setup_context=_save_context)
