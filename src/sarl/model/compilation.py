"""Compile the decoder layers with `torch.compile`. All layers and batch sizes share one graph."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from sarl.model.kernels.attention import TreeBatch
from sarl.model.kernels.paged import PagedMetadata


def compile_layers(layers: nn.ModuleList) -> None:
    """Compilation happens at the first call in each mode: sampling and training."""
    for index, layer in enumerate(layers):
        layer.forward = partial(_run_layer, layer, index)


def uncompile_layers(layers: nn.ModuleList) -> None:
    for layer in layers:
        vars(layer).pop("forward", None)


@cache
def _compile_forward() -> Callable[..., Any]:
    return torch.compile(lambda layer, *args, **kwargs: type(layer).forward(layer, *args, **kwargs))


def _run_layer(
    layer: nn.Module, index: int, hidden: Tensor, *arguments: Any, tree: TreeBatch, **options: Any
) -> Any:
    is_scoring = tree.kv_cache is None and not torch.is_grad_enabled()
    if is_scoring or len(tree.slots) == 1:  # Each would need a graph that no check at load covers.
        return type(layer).forward(layer, hidden, *arguments, tree=tree, **options)
    if torch.is_grad_enabled() and not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()  # Or the first layer would need its own graph.
    tree = tree.select_layer(index)
    assert isinstance(tree.layout, PagedMetadata)
    for tensor in (hidden, *(options.get("position_embeddings") or ()), *(tree.kv_cache or ())):
        torch._dynamo.maybe_mark_dynamic(tensor, 1)
    for tensor in (tree.slots, *tree.layout):
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return _compile_forward()(layer, hidden, *arguments, tree=tree, **options)
