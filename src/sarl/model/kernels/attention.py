"""Prefix-tree attention for sampling and training, registered with `transformers`."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from sarl.model.kernels.layout import Block, Layout
from sarl.model.kernels.paged import PagedMetadata, paged_attention

NAME = "sarl_tree"


@dataclass(frozen=True)
class TreeBatch:
    layout: Layout | PagedMetadata
    slots: Tensor
    """[token_count]: the KV cache slot of each token."""
    kv_cache: list[Tensor] | None
    """Per layer [2 * kv_heads, slot_count, head_dim], keys first. If None, slot i is token i."""
    windows: list[int | None] | None = None
    """Each layer's sliding window. None if no layer has one."""
    window_layouts: dict[int, Layout] = field(default_factory=dict)
    """By sliding window: replaces a `Layout` in which a path is longer than that window."""
    calls: list[int] | None = None
    """If given, each call checks its arguments and appends its layer's index."""
    is_single_layer: bool = False

    def select_layer(self, index: int) -> "TreeBatch":
        """Return the batch of one layer. Reading `layer_idx` would compile a graph for each."""
        kv_cache = self.kv_cache and [self.kv_cache[index]]
        windows = self.windows and [self.windows[index]]
        return replace(self, kv_cache=kv_cache, windows=windows, is_single_layer=True)


class UnsupportedAttentionError(Exception):
    """A model passes its attention function an argument that `tree_attention` would ignore."""


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree: TreeBatch,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attend from each token to its ancestors, after writing its key and value to the KV cache.

    Args:
        query: [1, heads, token_count, head_dim].
        key: [1, kv_heads, token_count, head_dim], as is `value`.

    Returns:
        The output, [1, token_count, heads, head_dim], and None for the attention weights.
    """
    index = 0 if tree.is_single_layer else module.layer_idx
    window = tree.windows[index] if tree.windows else None
    if tree.calls is not None:
        _require_supported(options | {"attention_mask": attention_mask}, window)
        tree.calls.append(index)
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    key_values = torch.cat([key[0], value[0]])
    if tree.kv_cache is not None:
        key_values = tree.kv_cache[index].index_copy_(1, tree.slots, key_values)
    query, head_dim = query.transpose(1, 2), query.shape[-1]
    if isinstance(tree.layout, PagedMetadata):
        return paged_attention(query[0], key_values, tree.layout, scaling, window)[None], None
    flattened = query.reshape(-1, head_dim), key_values.reshape(-1, head_dim)
    attend = _TreeAttention.apply if torch.is_grad_enabled() else _compute_attention
    layout = tree.window_layouts.get(window or 0, tree.layout)
    return attend(*flattened, layout, scaling).view(query.shape), None


def _require_supported(options: dict[str, Any], window: int | None) -> None:
    """Refuse arguments whose effect may be too small to measure on a short probe."""
    names = "attention_mask", "softcap", "s_aux", "position_bias", "alibi", "indices"
    unsupported = [name for name in names if options.get(name) is not None]
    if options.get("sliding_window") and not window:
        unsupported.append("sliding_window")
    if unsupported:
        raise UnsupportedAttentionError(f"its attention takes the argument {unsupported[0]}")


def _compute_attention(query: Tensor, key_values: Tensor, layout: Layout, scaling: float) -> Tensor:
    """Map [token_count * heads, head_dim] queries to outputs of that shape, block by block."""
    queries = query.index_select(0, layout.queries)
    outputs = torch.empty_like(queries)
    for block in layout.blocks:
        _, value, weights = _compute_weights(
            _get_block_rows(queries, block), key_values, block, scaling
        )
        torch.bmm(weights, value, out=_get_block_rows(outputs, block))
    return outputs.index_select(0, layout.outputs)


def _get_block_rows(rows: Tensor, block: Block) -> Tensor:
    """Return a view of the block's `rows`: [tiles * kv_heads, queries * group_size, head_dim]."""
    # The query heads of a GQA group become extra queries, so that each key is read once.
    return rows[block.rows].view(block.keys.shape[1], -1, rows.shape[1])


def _compute_weights(
    query: Tensor, key_values: Tensor, block: Block, scaling: float
) -> tuple[Tensor, ...]:
    """Return the block's keys, values and attention weights, batched over tiles * kv_heads."""
    key, value = key_values.index_select(0, block.keys.view(-1)).view(*block.keys.shape, -1)
    scores = query.new_empty(*query.shape[:2], key.shape[1])
    scores.baddbmm_(query, key.mT, beta=0, alpha=scaling)
    tile_count, _, queries, _, mask_width = block.mask.shape
    by_tile = scores.view(tile_count, len(key) // tile_count, queries, -1, key.shape[1])
    by_tile[..., -mask_width:].add_(block.mask)
    return key, value, torch.softmax(scores, -1, out=scores)


class _TreeAttention(torch.autograd.Function):
    """Recomputes attention weights in the backward pass, so memory is linear in the context."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key_values: Tensor, layout: Layout, scaling: float
    ) -> Tensor:
        ctx.save_for_backward(query, key_values)
        ctx.layout, ctx.scaling = layout, scaling
        return _compute_attention(query, key_values, layout, scaling)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (query, key_values), layout, scaling = ctx.saved_tensors, ctx.layout, ctx.scaling
        queries = query.index_select(0, layout.queries)
        d_outputs = grads[0].index_select(0, layout.queries)
        is_padding = layout.outputs[layout.queries] != torch.arange(
            len(queries), device=query.device
        )
        d_outputs[is_padding] = 0
        d_queries, d_key_values = (
            torch.empty_like(queries),
            torch.zeros_like(key_values, dtype=torch.float32),
        )
        for block in layout.blocks:
            block_query, d_output = (
                _get_block_rows(queries, block),
                _get_block_rows(d_outputs, block),
            )
            key, value, weights = _compute_weights(block_query, key_values, block, scaling)
            d_scores = torch._softmax_backward_data(d_output @ value.mT, weights, -1, weights.dtype)
            _get_block_rows(d_queries, block).baddbmm_(d_scores, key, beta=0, alpha=scaling)
            d_key, d_value = d_key_value = key.new_empty(2, *key.shape)
            d_key.baddbmm_(d_scores.mT, block_query, beta=0, alpha=scaling)
            torch.bmm(weights.mT, d_output, out=d_value)
            d_key_values.index_add_(0, block.keys.view(-1), d_key_value.flatten(0, 2).float())
        return (
            d_queries.index_select(0, layout.outputs),
            d_key_values.to(key_values.dtype),
            None,
            None,
        )


AttentionInterface.register(NAME, tree_attention)
