"""Triton kernels for a target's log-probability under `softmax(scale * logits)`, in fp32.

`logits` is [row_count, VOCAB_SIZE], and every other tensor is [row_count].
"""

import triton
import triton.language as tl


@triton.jit
def compute_logprobs(
    logits, tokens, logprobs, entropies, logsumexp, scale,
    VOCAB_SIZE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One program for each row, which it reads once."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB_SIZE
    # `total` sums exp(x - maximum), and `moment` sums that times x - maximum.
    maximum = tl.load(logits).to(tl.float32) * scale
    total, moment = tl.full([], 0, tl.float32), tl.full([], 0, tl.float32)
    for start in range(0, VOCAB_SIZE, STEP):
        columns = start + tl.arange(0, STEP)
        is_column = columns < VOCAB_SIZE
        x = tl.load(logits + columns, mask=is_column, other=0.0).to(tl.float32) * scale
        x = tl.where(is_column, x, -1e30)
        new_maximum = tl.maximum(maximum, tl.max(x))
        weights, shift = tl.exp(x - new_maximum), maximum - new_maximum
        moment = tl.exp(shift) * (moment + shift * total) + tl.sum(weights * (x - new_maximum))
        total = tl.exp(shift) * total + tl.sum(weights)
        maximum = new_maximum
    target = tl.load(logits + tl.load(tokens + row)).to(tl.float32) * scale
    tl.store(logprobs + row, target - maximum - tl.log(total))
    tl.store(entropies + row, tl.log(total) - moment / total)
    tl.store(logsumexp + row, maximum + tl.log(total))


@triton.jit
def compute_logit_gradient(
    logits, tokens, logsumexp, d_logprobs, d_logits, scale,
    VOCAB_SIZE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One program for each row and each `STEP` columns."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * STEP + tl.arange(0, STEP)
    offsets, is_column = row * VOCAB_SIZE + columns, columns < VOCAB_SIZE
    x = tl.load(logits + offsets, mask=is_column, other=0.0)
    probabilities = tl.exp(x.to(tl.float32) * scale - tl.load(logsumexp + row))
    one_hot = tl.where(columns == tl.load(tokens + row), 1.0, 0.0)
    gradient = (one_hot - probabilities) * (scale * tl.load(d_logprobs + row))
    tl.store(d_logits + offsets, gradient.to(x.dtype), mask=is_column)
