"""The token budget of a micro-batch, if `micro_batch_tokens` is unset."""

from sarl.model.device import get_free_bytes
from sarl.model.policy import Policy

DEFAULT_MICRO_BATCH_TOKENS = 2048
# A larger micro-batch is no faster.
_MIN_GPU_TOKENS, _MAX_GPU_TOKENS = 256, 16_384
# The rest is for the logits, the gradients and fragmentation.
_ACTIVATION_FRACTION = 0.6
# Each linear map's output is saved, and about as much again by the operation after it.
SAVED_ELEMENTS_PER_OUTPUT = 2


def select_micro_batch_tokens(policy: Policy) -> int:
    """Return the default or, on the GPU path, as many tokens as the free memory holds."""
    if not policy.uses_triton:
        return DEFAULT_MICRO_BATCH_TOKENS
    token_bytes = SAVED_ELEMENTS_PER_OUTPUT * sum(policy.layer_widths) * policy.dtype.itemsize
    token_count = int(_ACTIVATION_FRACTION * get_free_bytes(policy.device) / token_bytes)
    return min(max(token_count, _MIN_GPU_TOKENS), _MAX_GPU_TOKENS)
