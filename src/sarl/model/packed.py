"""The fast path's forward pass: the branches of a prefix tree, packed into one sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sarl.model import architecture
from sarl.model.branches import Branch, flatten_branches
from sarl.model.device import upload_array
from sarl.model.kernels.attention import TreeBatch
from sarl.model.kernels.layout import plan_layout
from sarl.model.kernels.paged import PagedMetadata, plan_tiles


def get_token_shape(config: Any) -> tuple[int, int, int]:
    """Return one token's shape: `(attention layers, key heads + value heads, head_dim)`."""
    layer_types = architecture.get_layer_types(config)
    layer_count = sum(name not in architecture.RECURRENT_LAYER_TYPES for name in layer_types)
    _, kv_head_count = architecture.get_head_counts(config)
    return layer_count, 2 * kv_head_count, architecture.get_head_dim(config)


@dataclass(frozen=True)
class PackedForward:
    head_counts: tuple[int, int]
    """The numbers of query heads and of key heads."""
    windows: list[int | None]
    """Each layer's sliding window."""
    dtype: torch.dtype
    uses_triton: bool

    @classmethod
    def from_config(cls, config: Any, dtype: torch.dtype, uses_triton: bool) -> "PackedForward":
        windows = architecture.get_layer_windows(config)
        return cls(architecture.get_head_counts(config), windows, dtype, uses_triton)

    @property
    def group_size(self) -> int:
        return self.head_counts[0] // self.head_counts[1]

    def prepare_inputs(
        self, branches: Sequence[Branch], kv_cache: list[Tensor] | None, device: torch.device
    ) -> tuple[Tensor, Tensor, TreeBatch]:
        """Return the token ids, the positions and the attention plan of `branches`."""
        tokens, positions, slots = (upload_array(row, device) for row in flatten_branches(branches))
        if self.uses_triton:
            arrays = plan_tiles(branches, self.group_size, needs_gradient=kv_cache is None)
            metadata = PagedMetadata(*(upload_array(array, device) for array in arrays))
            return tokens, positions, TreeBatch(metadata, slots, kv_cache, self.windows)
        slot_count = len(tokens) if kv_cache is None else kv_cache[0].shape[1]
        plan = branches, *self.head_counts, slot_count, tokens.new_empty(0, dtype=self.dtype)
        longest = max(len(branch.path) for branch in branches)
        window_layouts = {
            window: plan_layout(*plan, window)
            for window in set(self.windows)
            if window and window < longest
        }
        tree = TreeBatch(plan_layout(*plan), slots, kv_cache, self.windows, window_layouts)
        return tokens, positions, tree

    @staticmethod
    def run(backbone: Any, tokens: Tensor, positions: Tensor, tree: TreeBatch) -> Tensor:
        """Return the last hidden state of each token, as `(tokens, hidden_size)`."""
        output = backbone(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, tree=tree
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden
