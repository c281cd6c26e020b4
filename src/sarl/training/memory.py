"""Estimate the memory of one rank from the model's config alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from sarl.config.settings import Settings, TrainingSettings
from sarl.inference.local.kv_cache import get_bytes_per_token, get_cache_capacity
from sarl.model import architecture, size
from sarl.model.logprobs import HEAD_POSITIONS
from sarl.model.micro_batch import DEFAULT_MICRO_BATCH_TOKENS, SAVED_ELEMENTS_PER_OUTPUT

# A master weight, its gradient and Adam's two moments, all in fp32.
BYTES_PER_TRAINED_PARAMETER = 16
# Python, the libraries and allocator fragmentation.
RESERVE_GB = 1.5


@dataclass(frozen=True)
class MemoryEstimate:
    """Two parameter counts, and then sizes in GB."""

    parameters: int
    trained: int
    weights: float
    optimizer: float
    sampling: float
    training: float

    @property
    def peak(self) -> float:
        """Sampling and training alternate, so only the larger of the two counts."""
        return self.weights + self.optimizer + max(self.sampling, self.training) + RESERVE_GB


def estimate_memory(
    config: Any, dtype: torch.dtype, settings: Settings, workers: int
) -> MemoryEstimate:
    total_count = size.count_model_parameters(config)
    trained_count = count_trained_parameters(config, settings)
    frozen_count = total_count if settings.lora_rank else total_count - trained_count
    resident_count = frozen_count + trained_count / workers
    if workers > 1 and (settings.lora_rank or not settings.vllm):
        resident_count += trained_count  # the unsharded copy
    if settings.kl_weight and not settings.lora_rank:
        resident_count += total_count  # the reference policy
    cache_bytes = get_cache_capacity(config, dtype, settings) * get_bytes_per_token(config, dtype)
    head_bytes = 4 * HEAD_POSITIONS * architecture.get_text_config(config).vocab_size * 4
    if settings.train_embeddings and not settings.lora_rank:
        # Their gradients in the compute dtype, and with FSDP their unsharded weights too.
        copy_count = 2 if workers == 1 else 4
        head_bytes += size.count_embedding_parameters(config) * dtype.itemsize * copy_count
    return MemoryEstimate(
        total_count,
        trained_count,
        weights=resident_count * dtype.itemsize / 1e9,
        optimizer=trained_count * BYTES_PER_TRAINED_PARAMETER / workers / 1e9,
        sampling=0.0 if settings.vllm else cache_bytes / 1e9,
        training=(count_saved_activations(config, settings) * dtype.itemsize + head_bytes) / 1e9,
    )


def count_trained_parameters(config: Any, settings: TrainingSettings) -> int:
    if settings.lora_rank:
        return size.count_adapter_parameters(config, settings)
    frozen_count = 0 if settings.train_embeddings else size.count_embedding_parameters(config)
    return size.count_model_parameters(config) - frozen_count


def count_saved_activations(config: Any, settings: Settings) -> int:
    """Count the elements saved for the backward pass of a micro-batch or the longest episode."""
    widths = size.list_layer_widths(config)
    layer_count, hidden_size = len(widths), architecture.get_text_config(config).hidden_size
    per_layer = SAVED_ELEMENTS_PER_OUTPUT * sum(widths) / layer_count
    budget = settings.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS
    context_length = min(settings.max_context, architecture.get_max_positions(config))
    token_count = max(budget, context_length)
    recomputed_count = math.ceil((1 - budget / token_count) * layer_count)
    # The active layer also holds its gradients. A recomputed layer saves only its input.
    saved_layers = max(1, layer_count - recomputed_count) + 0.5
    return int(token_count * (saved_layers * per_layer + recomputed_count * hidden_size))
