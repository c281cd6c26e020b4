"""Select the fast path for a model if it reproduces the model's own forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sarl.model import architecture, probe
from sarl.model.architecture import TextModel
from sarl.model.branches import Branch
from sarl.model.cache_check import check_cache_support
from sarl.model.gpu_check import check_triton_kernels
from sarl.model.head import LogitTransform, measure_logit_transform, run_to_head
from sarl.model.kernels import attention, cpu, paged
from sarl.model.native_cache import CacheSupport
from sarl.model.packed import PackedForward, get_token_shape
from sarl.model.probe import PathMismatchError, describe_failure, require_error_below
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger

# Replaces a model's sliding window during the check, so that the probe is longer than it.
PROBE_WINDOW = 4
# In bf16 the fast path may be this many times as far from fp32 as the model's own forward pass.
MAX_ERROR_RATIO, BF16_ERROR_MARGIN = 3, 0.02
_STATES = "the fast path's hidden states"


@dataclass(frozen=True)
class ModelPath:
    logit_transform: LogitTransform | None
    """None if only the model's own code gives its logits."""
    packed: PackedForward | None = None
    """None on the general path."""
    supports_cuda_graphs: bool = False
    tolerance: float = BF16_ERROR_MARGIN
    """The mean relative error of hidden states that rounding in the compute dtype can explain."""
    general_reason: str = ""
    cache_support: CacheSupport = field(default_factory=CacheSupport)


@torch.no_grad()
def select_path(
    name: str, text_model: TextModel, device: torch.device, dtype: torch.dtype
) -> ModelPath:
    """Check the model `name`, and install the fast path's kernels in it if they are correct.

    Raises:
        SarlError: The model's own forward pass fails, or is not causal.
    """
    config, tokens = text_model.config, probe.create_probe_tokens(text_model, device)
    reason = architecture.describe_unpackable_feature(config)
    with torch.random.fork_rng(devices=[]):
        if not reason:
            model_attention = config._attn_implementation
            try:
                return _select_fast_path(name, text_model, tokens, dtype)
            except Exception as error:
                reason = describe_failure("the fast path", error)
            config._attn_implementation = model_attention
            cpu.unpatch_linear_layers(text_model.model)
        # GPU kernels for recurrent layers may not support fp32.
        check_dtype = dtype if device.type == "cuda" else torch.float32
        expected, transform = _run_reference(name, text_model, tokens, check_dtype)
        support = check_cache_support(text_model, tokens, expected, check_dtype)
    return ModelPath(transform, general_reason=reason, cache_support=support)


def _select_fast_path(
    name: str, text_model: TextModel, tokens: Tensor, dtype: torch.dtype
) -> ModelPath:
    with _shorten_window(text_model.config):
        expected, transform = _run_reference(name, text_model, tokens, torch.float32)
        if transform is None:
            raise PathMismatchError("its logits are not its head's output, scaled or capped")
        tolerance = _install_fast_path(text_model, tokens, expected, dtype)
        check = partial(_check_compute_dtype, text_model, tokens, expected, dtype, tolerance)
        uses_triton, supports_cuda_graphs = paged.has_triton(tokens.device, dtype), False
        if uses_triton:
            try:
                check_triton_kernels(text_model, tokens.device, dtype)
                supports_cuda_graphs = check(uses_triton=True)
            except Exception as error:
                reason, uses_triton = describe_failure("Triton", error), False
                logger.warning(f"{name} runs without the GPU kernels, which is slower: {reason}")
        if not uses_triton and dtype != torch.float32:
            check(uses_triton=False)
    packed = PackedForward.from_config(text_model.config, dtype, uses_triton)
    return ModelPath(transform, packed, supports_cuda_graphs, tolerance)


@contextmanager
def _shorten_window(config: Any) -> Iterator[None]:
    if not any(architecture.get_layer_windows(config)):
        yield
        return
    window, config.sliding_window = config.sliding_window, PROBE_WINDOW
    try:
        yield
    finally:
        config.sliding_window = window


def _run_reference(
    name: str, text_model: TextModel, tokens: Tensor, dtype: torch.dtype
) -> tuple[Tensor, LogitTransform | None]:
    try:
        with probe.cast_layerwise(text_model, tokens.device, dtype):
            hidden, transform = measure_logit_transform(text_model, tokens)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise SarlError(f"{name}: its own forward pass on token ids fails ({error!r})") from error
    if hidden.shape[:-1] != tokens.shape:
        raise SarlError(f"{name} is not a causal language model: it has no state for each token")
    if not hidden.isfinite().all():
        raise SarlError(f"{name}: its logits are not finite; its weights may be damaged")
    first, second = hidden[:, : probe.SHARED_LENGTH].float()
    tolerance = probe.FP32_TOLERANCE if dtype == torch.float32 else 0.1
    if probe.compute_relative_errors(first, second).median() > tolerance:
        raise SarlError(f"{name} is not a causal language model: its tokens attend to later ones")
    return hidden, transform


def _install_fast_path(
    text_model: TextModel, tokens: Tensor, expected: Tensor, dtype: torch.dtype
) -> float:
    """Install the kernels and raise if they are wrong in fp32. Return the tolerance for `dtype`."""
    config, device, own_error = text_model.config, tokens.device, 0.0
    if dtype != torch.float32:
        with probe.cast_layerwise(text_model, device, dtype):
            hidden, _ = run_to_head(text_model, tokens, use_cache=False)
        own_error = probe.compute_relative_errors(hidden, expected).mean().item()
    config._attn_implementation = attention.NAME
    if device.type == "cpu":
        cpu.patch_linear_layers(text_model.model, dtype)
    # In fp32, where rounding cannot hide a small difference between the two computations.
    actual = _run_packed(text_model, tokens, torch.float32, False)
    errors = probe.compute_relative_errors(actual, expected)
    require_error_below(_STATES, errors.max(), probe.FP32_TOLERANCE)
    return MAX_ERROR_RATIO * own_error + BF16_ERROR_MARGIN


def _check_compute_dtype(
    text_model: TextModel,
    tokens: Tensor,
    expected: Tensor,
    dtype: torch.dtype,
    tolerance: float,
    uses_triton: bool,
) -> bool:
    """Raise if the kernels that will be used are wrong. Return whether CUDA graphs can be used."""
    detector = probe.SynchronizationDetector()  # type: ignore[no-untyped-call]
    with detector if uses_triton else nullcontext():
        actual = _run_packed(text_model, tokens, dtype, uses_triton)
    errors = probe.compute_relative_errors(actual, expected)
    require_error_below(_STATES, errors.mean(), tolerance)
    require_error_below(_STATES, errors[:, -1].min(), 2 * tolerance)  # the decoded tokens
    # A grouped matmul over experts may read its group sizes on the host.
    has_experts = any(parameter.dim() > 2 for parameter in text_model.layers.parameters())
    return uses_triton and not detector.has_synchronized and not has_experts


def _run_packed(
    text_model: TextModel, tokens: Tensor, dtype: torch.dtype, uses_triton: bool
) -> Tensor:
    """Prefill both sequences as one tree, decode their last tokens, and return all states."""
    (first, second), shared = tokens.tolist(), probe.SHARED_LENGTH
    paths = np.arange(tokens.numel()).reshape(tokens.shape)
    paths[1, :shared] = paths[0, :shared]
    prefill = [Branch(first[:-1], paths[0, :-1]), Branch(second[shared:-1], paths[1, :-1])]
    decode = [Branch(first[-1:], paths[0]), Branch(second[-1:], paths[1])]
    packed = PackedForward.from_config(text_model.config, dtype, uses_triton)
    layer_count, head_count, head_dim = get_token_shape(text_model.config)
    kv_cache = list(tokens.new_zeros(layer_count, head_count, paths.size, head_dim, dtype=dtype))
    hidden = tokens.new_zeros(paths.size, text_model.head.in_features, dtype=dtype)
    with probe.cast_layerwise(text_model, tokens.device, dtype):
        for branches in (prefill, decode):
            ids, positions, tree = packed.prepare_inputs(branches, kv_cache, tokens.device)
            calls: list[int] = []
            output = packed.run(text_model.backbone, ids, positions, replace(tree, calls=calls))
            if calls != list(range(len(text_model.layers))):
                raise PathMismatchError("its layers do not each call the attention interface once")
            hidden.index_copy_(0, tree.slots, output)
    return hidden.index_select(0, tokens.new_tensor(paths.ravel())).view(*tokens.shape, -1)
