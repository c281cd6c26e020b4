"""Run a model on a short input with its weights cast one layer at a time, and compare results."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from sarl.model.architecture import TextModel
from sarl.model.kernels.attention import UnsupportedAttentionError

# Relative errors of a token's hidden state. Rounding alone gives about 1e-6 in fp32.
FP32_TOLERANCE = 1e-3
PROBE_LENGTH, SHARED_LENGTH = 12, 5


class PathMismatchError(Exception):
    """An optimized computation differs from its reference."""


def require_error_below(name: str, error: Tensor, limit: float) -> None:
    if not error <= limit:
        raise PathMismatchError(
            f"{name} differ from the reference by {error:.2g}, above the limit of {limit:.2g}"
        )


def describe_failure(component: str, error: Exception) -> str:
    """Return why the check of `component` failed. Running out of memory is raised again."""
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    if isinstance(error, PathMismatchError | UnsupportedAttentionError):
        return str(error)
    return f"{component} raised {type(error).__name__}: {str(error).strip().partition('\n')[0]}"


def create_probe_tokens(text_model: TextModel, device: torch.device) -> Tensor:
    """Return two sequences of `PROBE_LENGTH` token ids with a common prefix of `SHARED_LENGTH`."""
    # Special and multimodal tokens are at either end of a vocabulary.
    limit = min(text_model.config.vocab_size // 2, 4000)
    tokens = limit // 4 + torch.arange(2 * PROBE_LENGTH).view(2, -1) * 37 % (limit - limit // 4)
    tokens[1, :SHARED_LENGTH] = tokens[0, :SHARED_LENGTH]
    return tokens.to(device)


def compute_relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Return the error of each hidden state over its norm. It is infinite in place of NaN."""
    errors: Tensor = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(1e-30)
    return errors.nan_to_num(torch.inf, torch.inf)


@contextmanager
def cast_layerwise(
    text_model: TextModel, device: torch.device, dtype: torch.dtype
) -> Iterator[None]:
    """Compute in `dtype` on `device`. Of the layers, only the running one is copied."""
    originals: dict[nn.Parameter, Tensor] = {}

    def cast(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = originals.setdefault(parameter, parameter.data).to(device, dtype)

    def restore(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = originals.pop(parameter, parameter.data)

    with ExitStack() as stack:
        stack.callback(lambda: restore(list(originals)))
        cast(text_model.get_text_parameters() - set(text_model.layers.parameters()))
        for layer in text_model.layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda m, _: cast(m.parameters())))
            stack.enter_context(layer.register_forward_hook(lambda m, *_: restore(m.parameters())))
        yield


class SynchronizationDetector(TorchDispatchMode):
    """Detects an operator that reads a tensor's values on the host. No CUDA graph can hold one."""

    has_synchronized = False

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if operator is torch.ops.aten.index.Tensor:
            indices = [index for index in arguments[1] if index is not None]
            self.has_synchronized |= any(index.dtype == torch.bool for index in indices)
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            self.has_synchronized |= not tags.isdisjoint(operator.tags)
        return operator(*arguments, **options or {})
