"""Log-softmax, target selection and entropy in one pass over the logits, with no fp32 copy."""

import math
from typing import Any

import torch
from torch import Tensor

LAUNCH_OPTIONS = {"STEP": 4096, "num_warps": 4, "enable_fp_fusion": True}


def score_targets(logits: Tensor, tokens: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities of `tokens` and the entropies, under `softmax(scale * logits)`.

    `logits` is [row_count, vocab_size], and the others are [row_count]. Entropies have no gradient.
    """
    outputs: tuple[Tensor, Tensor] = _ScoreTargets.apply(logits.contiguous(), tokens, scale)
    return outputs


class _ScoreTargets(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        from sarl.model.kernels.triton_head import compute_logprobs

        logprobs, entropies, logsumexp = (
            torch.empty_like(tokens, dtype=torch.float32) for _ in range(3)
        )
        with torch.cuda.device_of(logits):
            compute_logprobs[len(logits),](
                logits, tokens, logprobs, entropies, logsumexp, scale, logits.shape[1],
                **LAUNCH_OPTIONS,
            )  # fmt: skip
        ctx.save_for_backward(logits, tokens, logsumexp)
        ctx.mark_non_differentiable(entropies)
        ctx.scale = scale
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        from sarl.model.kernels.triton_head import compute_logit_gradient

        logits, tokens, logsumexp = ctx.saved_tensors
        d_logits, (row_count, vocab_size) = torch.empty_like(logits), logits.shape
        with torch.cuda.device_of(logits):
            compute_logit_gradient[row_count, math.ceil(vocab_size / LAUNCH_OPTIONS["STEP"])](
                logits, tokens, logsumexp, grads[0].contiguous(), d_logits, ctx.scale, vocab_size,
                **LAUNCH_OPTIONS,
            )  # fmt: skip
        return d_logits, None, None
