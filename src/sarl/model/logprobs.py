"""Log-probabilities of sampled tokens, and the gradient of a loss on them.

The LM head runs only at target positions, in chunks. A target's index counts the targets of all
rows, row by row.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from sarl.model.architecture import get_rope_threshold
from sarl.model.device import upload_array
from sarl.model.kernels.fused_head import score_targets
from sarl.model.micro_batch import select_micro_batch_tokens
from sarl.model.padded import build_padded_batches
from sarl.model.policy import Policy
from sarl.model.prefix_tree import (
    LossPosition,
    PrefixTree,
    Target,
    TrainingSequence,
    build_prefix_trees,
)
from sarl.utils.progress import create_progress_bar

HEAD_POSITIONS, FUSED_HEAD_POSITIONS = 128, 1024
Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Maps the indices and log-probabilities of some targets to their part of the loss, a scalar."""
[_PADDING_TREE] = build_prefix_trees([TrainingSequence([0, 0], [Target(1)])], 1)


@torch.no_grad()
def compute_logprobs(
    policy: Policy, rows: Sequence[TrainingSequence], max_tokens: int | None
) -> torch.Tensor:
    """Return each target's log-probability, shape `(target_count,)`. All ranks must call this."""
    result = torch.empty(sum(len(row.targets) for row in rows), device=policy.device)
    for tree in _build_micro_batches(policy, rows, max_tokens or select_micro_batch_tokens(policy)):
        hidden = policy.forward(tree.branches, None)
        for indices, logprobs in _iterate_logprob_chunks(policy, tree, hidden):
            if tree is not _PADDING_TREE:
                result[indices] = logprobs
    return result


def backward(
    policy: Policy,
    rows: Sequence[TrainingSequence],
    max_tokens: int | None,
    loss: Loss,
    entropies: torch.Tensor | None = None,
) -> float:
    """Accumulate the gradient of `loss` and return this rank's loss. All ranks must call this.

    Args:
        policy: The model whose parameters receive the gradient.
        rows: The token sequences and their targets.
        max_tokens: The token budget of a micro-batch. A larger tree uses activation checkpointing.
            None selects it for the device.
        loss: Called once for each chunk of targets. The results are summed.
        entropies: An output buffer of shape `(target_count,)`, for the entropy of the
            distribution that each target was drawn from.
    """
    total_loss = torch.zeros((), device=policy.device)
    max_tokens = max_tokens or select_micro_batch_tokens(policy)
    trees = _build_micro_batches(policy, rows, max_tokens)
    for tree in create_progress_bar("training", "micro-batches", len(trees), trees):
        is_padding = tree is _PADDING_TREE
        with _checkpoint_layers(policy, 1 - max_tokens / tree.size):
            hidden = policy.forward(tree.branches, None)
            # Detached, so that each chunk's logits are freed before the next chunk is computed.
            head_input = hidden.detach().requires_grad_()
            for indices, logprobs in _iterate_logprob_chunks(
                policy, tree, head_input, None if is_padding else entropies
            ):
                chunk_loss = 0 * logprobs.sum() if is_padding else loss(indices, logprobs)
                torch.autograd.backward(chunk_loss)
                total_loss += chunk_loss.detach()
            torch.autograd.backward(hidden, head_input.grad)
    return total_loss.item()


def _build_micro_batches(
    policy: Policy, rows: Sequence[TrainingSequence], max_tokens: int
) -> list[PrefixTree]:
    """Pad all ranks to the same count: each pass over sharded weights is a collective operation."""
    if policy.path.packed:
        trees = list(build_prefix_trees(rows, max_tokens))
    else:
        trees = list(build_padded_batches(rows, max_tokens, get_rope_threshold(policy.config)))
    return trees + [_PADDING_TREE] * (max(policy.process_group.gather(len(trees))) - len(trees))


def _iterate_logprob_chunks(
    policy: Policy, tree: PrefixTree, hidden: torch.Tensor, entropies: torch.Tensor | None = None
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield target indices and their log-probabilities. `hidden` is `(tree.size, hidden_size)`."""
    by_distribution: dict[tuple[float, tuple[int, ...]], list[LossPosition]] = defaultdict(list)
    for leaf in tree.loss_positions:
        by_distribution[leaf.target.temperature, leaf.target.allowed_token_ids].append(leaf)
    for (temperature, allowed_token_ids), leaves in by_distribution.items():
        transform = policy.path.logit_transform
        if policy.uses_triton and transform and not (transform.cap or allowed_token_ids):
            scale = transform.scale / temperature
            yield from _iterate_fused_chunks(policy, leaves, hidden, scale, entropies)
            continue
        slots, rows = np.unique([leaf.slot for leaf in leaves], return_inverse=True)
        target_indices = np.array([leaf.target_index for leaf in leaves])
        tokens = [leaf.token for leaf in leaves]
        columns = np.array([*map(allowed_token_ids.index, tokens)] if allowed_token_ids else tokens)
        for start in range(0, len(slots), HEAD_POSITIONS):
            states = hidden[upload_array(slots[start : start + HEAD_POSITIONS], policy.device)]
            logprobs = policy.compute_next_token_logprobs(states, temperature, allowed_token_ids)
            in_chunk = (start <= rows) & (rows < start + HEAD_POSITIONS)
            coordinates = np.stack([target_indices, rows - start, columns])[:, in_chunk]
            indices, chunk_rows, chunk_columns = upload_array(coordinates, policy.device)
            if entropies is not None:
                entropies[indices] = _compute_entropy(logprobs.detach())[chunk_rows]
            # The backward pass of plain indexing sums repeated entries in no fixed order.
            flat_indices = chunk_rows * logprobs.shape[1] + chunk_columns
            yield indices, logprobs.flatten().index_select(0, flat_indices)


def _iterate_fused_chunks(
    policy: Policy,
    leaves: list[LossPosition],
    hidden: torch.Tensor,
    scale: float,
    entropies: torch.Tensor | None,
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """As `_iterate_logprob_chunks`, for `leaves` that were drawn from `softmax(scale * logits)`."""
    for chunk in itertools.batched(leaves, FUSED_HEAD_POSITIONS):
        fields = zip(*((leaf.target_index, leaf.slot, leaf.token) for leaf in chunk), strict=True)
        indices, slots, tokens = (upload_array(values, policy.device) for values in fields)
        logits = policy.head(hidden.index_select(0, slots))
        logprobs, chunk_entropies = score_targets(logits, tokens, scale)
        if entropies is not None:
            entropies[indices] = chunk_entropies
        yield indices, logprobs


def _compute_entropy(logprobs: torch.Tensor) -> torch.Tensor:
    """Reduce the last dimension. `nansum` counts 0 * -inf as 0."""
    return -logprobs.exp().mul_(logprobs).nansum(-1)


@contextmanager
def _checkpoint_layers(policy: Policy, fraction: float) -> Iterator[None]:
    """Apply activation checkpointing to the first `fraction` of the layers."""
    all_layers = list(policy.text_model.layers)
    layers = all_layers[: max(0, math.ceil(fraction * len(all_layers)))]
    compiled_forwards = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer, compiled_forward in zip(layers, compiled_forwards, strict=True):
            del layer.forward
            if compiled_forward:
                layer.forward = compiled_forward
