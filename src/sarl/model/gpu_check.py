"""Check the Triton kernels and the compiled layers against plain PyTorch, gradients included."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sarl.model import architecture, probe
from sarl.model.architecture import TextModel
from sarl.model.branches import Branch
from sarl.model.compilation import compile_layers, uncompile_layers
from sarl.model.kernels.attention import tree_attention
from sarl.model.kernels.fused_head import score_targets
from sarl.model.kernels.paged import TILE_SIZE
from sarl.model.packed import PackedForward
from sarl.utils.logging import logger

# Of one kernel against fp32 on the same inputs. Rounding to bf16 gives about 0.003.
KERNEL_TOLERANCE = 0.02
# A gradient passes every layer twice, so it gets a multiple of the hidden states' tolerance.
GRADIENT_TOLERANCE_RATIO = 3
_CHECK_WINDOW = 20
# Both paths cross a tile boundary.
_BRANCHES = (
    Branch([0] * (TILE_SIZE + 6), np.arange(TILE_SIZE + 6)),
    Branch([0] * 9, np.r_[: TILE_SIZE - 4, TILE_SIZE + 6 : TILE_SIZE + 15]),
)


def check_triton_kernels(text_model: TextModel, device: torch.device, dtype: torch.dtype) -> None:
    """Raise `PathMismatchError` if a kernel is wrong on random inputs of the model's shapes."""
    config, generator = text_model.config, torch.Generator().manual_seed(0)
    head_counts = heads, kv_heads = architecture.get_head_counts(config)

    def create_input(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def attend(uses_triton: bool, window: int | None, *inputs: Tensor) -> Sequence[Tensor]:
        packed = PackedForward(head_counts, [window], inputs[0].dtype, uses_triton)
        tree = packed.prepare_inputs(_BRANCHES, None, device)[2].select_layer(0)
        query, key, value = inputs
        return tree_attention(None, query, key, value, None, tree=tree)[:1]

    shape = sum(len(branch.tokens) for branch in _BRANCHES), architecture.get_head_dim(config)
    inputs = [create_input(1, count, *shape) for count in (heads, kv_heads, kv_heads)]
    for window in {window and _CHECK_WINDOW for window in architecture.get_layer_windows(config)}:
        implementations = partial(attend, True, window), partial(attend, False, window)
        _compare_kernel("the attention kernel's results", *implementations, inputs)

    vocab_size = text_model.head.out_features
    tokens = torch.tensor([0, vocab_size - 1], device=device)

    def score_plainly(logits: Tensor) -> Sequence[Tensor]:
        distribution = torch.distributions.Categorical(logits=2 * logits)
        return distribution.log_prob(tokens), distribution.entropy()

    score = partial(score_targets, tokens=tokens, scale=2.0)
    _compare_kernel(
        "the head kernel's results", score, score_plainly, [create_input(2, vocab_size)]
    )


def _compare_kernel(
    name: str,
    kernel: Callable[..., Sequence[Tensor]],
    reference: Callable[..., Sequence[Tensor]],
    inputs: list[Tensor],
) -> None:
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    actual = _compute_with_gradients(lambda: kernel(*leaves), leaves)
    expected = _compute_with_gradients(lambda: reference(*(x.float() for x in leaves)), leaves)
    for pair in zip(actual, expected, strict=True):
        probe.require_error_below(name, _compute_total_error([pair]), KERNEL_TOLERANCE)


def compile_checked_layers(
    text_model: TextModel, packed: PackedForward, device: torch.device, tolerance: float
) -> bool:
    """Compile the layers if they reproduce the eager ones. Return whether they were compiled."""
    tokens = probe.create_probe_tokens(text_model, device).flatten().tolist()
    inputs = packed.prepare_inputs([Branch(tokens, np.arange(len(tokens)))], None, device)
    parameters = [p for p in text_model.layers.parameters() if p.requires_grad]

    def run_model() -> list[Tensor]:
        return _compute_with_gradients(
            lambda: [packed.run(text_model.backbone, *inputs)], parameters
        )

    expected = run_model()
    logger.info("Compiling the model's layers")
    compile_layers(text_model.layers)
    try:
        hidden, *gradients = zip(run_model(), expected, strict=True)
        probe.require_error_below("its hidden states", _compute_total_error([hidden]), tolerance)
        limit = GRADIENT_TOLERANCE_RATIO * tolerance
        probe.require_error_below("its gradients", _compute_total_error(gradients), limit)
    except Exception as error:
        uncompile_layers(text_model.layers)
        reason = probe.describe_failure("torch.compile", error)
        logger.warning(f"The model runs without compilation, which is slower: {reason}")
        return False
    return True


@torch.enable_grad()
def _compute_with_gradients(
    function: Callable[[], Sequence[Tensor]], leaves: Sequence[Tensor]
) -> list[Tensor]:
    """Return the outputs, then the gradients of a fixed random projection of the first output."""
    outputs = function()
    weights = torch.randn(outputs[0].shape, generator=torch.Generator().manual_seed(1))
    gradients = torch.autograd.grad(
        outputs[0], leaves, weights.to(outputs[0]), materialize_grads=True
    )
    return [*(output.detach() for output in outputs), *gradients]


def _compute_total_error(pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Return the relative error of the concatenated `(actual, expected)` pairs."""
    errors = torch.stack([(actual.float() - expected).norm() for actual, expected in pairs])
    norms = torch.stack([expected.float().norm() for _, expected in pairs])
    return torch.div(errors.norm(), norms.norm())
