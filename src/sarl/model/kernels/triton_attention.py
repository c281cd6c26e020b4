"""Triton kernels for causal attention that reads keys and values in place, through slot indices.

`query` is [token_count, heads, HEAD_DIM] and `key_values` is [2 * KV_HEADS, slot_count, HEAD_DIM].
A program handles one tile (see `PagedMetadata`) and one KV head. A row is a token and one of that
head's `GROUP_SIZE` query heads, so a GQA group reads each key once. Logarithms are in base 2.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Their values and alignments vary between batches, and must not cause a compilation.
_UNSPECIALIZED = ["key_slots", "tiles", "slot_count", "window"]


@triton.jit
def _load_tile(tiles, KV_HEADS: tl.constexpr):
    tile = tiles + tl.program_id(0) // KV_HEADS * 5
    return tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4)


@triton.jit
def _locate_rows(
    rows, query_start, query_count, key_count, KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr
):
    """Return each row's index in [token_count * heads], its position, and whether it exists."""
    tokens, kv_head = rows // GROUP_SIZE, tl.program_id(0) % KV_HEADS
    indices = ((query_start + tokens) * KV_HEADS + kv_head) * GROUP_SIZE + rows % GROUP_SIZE
    positions = tl.minimum(key_count - query_count + tokens, key_count - 1)
    return indices.to(tl.int64), positions, tokens < query_count


@triton.jit
def _locate_vectors(base, indices, is_valid, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """Return the pointers and the mask of `indices` in the [any, HEAD_DIM] tensor at `base`."""
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    return base + indices[:, None] * HEAD_DIM + channels, is_valid[:, None] & (channels < HEAD_DIM)


@triton.jit
def _load_vectors(base, indices, is_valid, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    pointers, mask = _locate_vectors(base, indices, is_valid, HEAD_DIM, BLOCK_DIM)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def _load_keys(
    key_values, path, columns, end, slot_count,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Return the keys and values of `columns` below `end`, and their indices in `key_values`."""
    slots = tl.load(path + columns, mask=columns < end, other=0).to(tl.int64)
    keys = tl.program_id(0) % KV_HEADS * slot_count + slots
    values = keys + KV_HEADS * slot_count
    k = _load_vectors(key_values, keys, columns < end, HEAD_DIM, BLOCK_DIM)
    return k, _load_vectors(key_values, values, columns < end, HEAD_DIM, BLOCK_DIM), keys, values


@triton.jit
def _compute_scores(left, right, distances, scale, window):
    """`distances` are the queries' positions minus the keys'."""
    scores = tl.dot(left, tl.trans(right)) * (scale * LOG2_E)
    return tl.where((distances >= 0) & (distances < window), scores, float("-inf"))


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def compute_output(
    query, key_values, output, logsumexp, key_slots, tiles, slot_count, scale, window,
    KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, TILE_SIZE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    query_start, query_count, key_start, key_count, first_row = _load_tile(tiles, KV_HEADS)
    if query_count == 0:
        return
    rows, positions, is_row = _locate_rows(
        first_row + tl.arange(0, TILE_SIZE), query_start, query_count, key_count,
        KV_HEADS, GROUP_SIZE,
    )  # fmt: skip
    q = _load_vectors(query, rows, is_row, HEAD_DIM, BLOCK_DIM)
    # Finite, since a window can hide a whole step from a row.
    maximum = tl.full([TILE_SIZE], -1e30, tl.float32)
    total = tl.full([TILE_SIZE], 0, tl.float32)
    accumulator = tl.full([TILE_SIZE, BLOCK_DIM], 0, tl.float32)
    end = tl.max(positions) + 1
    for start in range(tl.maximum(tl.min(positions) + 1 - window, 0), end, STEP):
        columns = start + tl.arange(0, STEP)
        k, v, _keys, _values = _load_keys(
            key_values, key_slots + key_start, columns, end, slot_count,
            KV_HEADS, HEAD_DIM, BLOCK_DIM,
        )  # fmt: skip
        scores = _compute_scores(q, k, positions[:, None] - columns[None, :], scale, window)
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.exp2(scores - new_maximum[:, None])
        correction = tl.exp2(maximum - new_maximum)
        total = total * correction + tl.sum(weights, 1)
        accumulator = tl.dot(weights.to(v.dtype), v, accumulator * correction[:, None])
        maximum = new_maximum
    pointers, mask = _locate_vectors(output, rows, is_row, HEAD_DIM, BLOCK_DIM)
    tl.store(pointers, (accumulator / total[:, None]).to(q.dtype), mask=mask)
    tl.store(logsumexp + rows, maximum + tl.log2(total), mask=is_row)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def compute_query_gradient(
    query, key_values, output, logsumexp, d_output, d_query, output_dots,
    key_slots, tiles, slot_count, scale, window,
    KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, TILE_SIZE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also writes `output_dots`: each row's dot product of `output` and `d_output`."""
    query_start, query_count, key_start, key_count, first_row = _load_tile(tiles, KV_HEADS)
    rows, positions, is_row = _locate_rows(
        first_row + tl.arange(0, TILE_SIZE), query_start, query_count, key_count,
        KV_HEADS, GROUP_SIZE,
    )  # fmt: skip
    q = _load_vectors(query, rows, is_row, HEAD_DIM, BLOCK_DIM)
    o = _load_vectors(output, rows, is_row, HEAD_DIM, BLOCK_DIM)
    d_o = _load_vectors(d_output, rows, is_row, HEAD_DIM, BLOCK_DIM)
    dots = tl.sum(o.to(tl.float32) * d_o.to(tl.float32), 1)
    tl.store(output_dots + rows, dots, mask=is_row)
    normalizers = tl.load(logsumexp + rows, mask=is_row, other=0.0)
    d_q = tl.full([TILE_SIZE, BLOCK_DIM], 0, tl.float32)
    end = tl.max(positions) + 1
    for start in range(tl.maximum(tl.min(positions) + 1 - window, 0), end, STEP):
        columns = start + tl.arange(0, STEP)
        k, v, _keys, _values = _load_keys(
            key_values, key_slots + key_start, columns, end, slot_count,
            KV_HEADS, HEAD_DIM, BLOCK_DIM,
        )  # fmt: skip
        scores = _compute_scores(q, k, positions[:, None] - columns[None, :], scale, window)
        weights = tl.exp2(scores - normalizers[:, None])
        d_scores = weights * (tl.dot(d_o, tl.trans(v)) - dots[:, None])
        d_q = tl.dot(d_scores.to(k.dtype), k, d_q)
    pointers, mask = _locate_vectors(d_query, rows, is_row, HEAD_DIM, BLOCK_DIM)
    tl.store(pointers, (d_q * scale).to(q.dtype), mask=mask)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def accumulate_key_value_gradient(
    query, key_values, logsumexp, d_output, output_dots, d_key_values,
    key_slots, tiles, slot_count, scale, window,
    KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, TILE_SIZE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Adds atomically to the fp32 `d_key_values`, since branches share slots."""
    query_start, query_count, key_start, key_count, first_column = _load_tile(tiles, KV_HEADS)
    columns = first_column + tl.arange(0, TILE_SIZE)
    is_column = columns < key_count
    k, v, keys, values = _load_keys(
        key_values, key_slots + key_start, columns, key_count, slot_count,
        KV_HEADS, HEAD_DIM, BLOCK_DIM,
    )  # fmt: skip
    d_k = tl.full([TILE_SIZE, BLOCK_DIM], 0, tl.float32)
    d_v = tl.full([TILE_SIZE, BLOCK_DIM], 0, tl.float32)
    first_token = first_column - (key_count - query_count)
    end_token = tl.minimum(query_count, first_token + TILE_SIZE - 1 + window)
    for start in range(tl.maximum(first_token, 0) * GROUP_SIZE, end_token * GROUP_SIZE, STEP):
        rows, positions, is_row = _locate_rows(
            start + tl.arange(0, STEP), query_start, query_count, key_count, KV_HEADS, GROUP_SIZE
        )
        # A row that does not exist has d_o = 0, and so adds nothing.
        q = _load_vectors(query, rows, is_row, HEAD_DIM, BLOCK_DIM)
        d_o = _load_vectors(d_output, rows, is_row, HEAD_DIM, BLOCK_DIM)
        scores = _compute_scores(k, q, positions[None, :] - columns[:, None], scale, window)
        weights = tl.exp2(scores - tl.load(logsumexp + rows, mask=is_row, other=0.0)[None, :])
        d_v = tl.dot(weights.to(q.dtype), d_o, d_v)
        dots = tl.load(output_dots + rows, mask=is_row, other=0.0)
        d_scores = weights * (tl.dot(v, tl.trans(d_o)) - dots[None, :])
        d_k = tl.dot(d_scores.to(q.dtype), q, d_k)
    pointers, mask = _locate_vectors(d_key_values, keys, is_column, HEAD_DIM, BLOCK_DIM)
    tl.atomic_add(pointers, d_k * scale, mask=mask, sem="relaxed")
    pointers, mask = _locate_vectors(d_key_values, values, is_column, HEAD_DIM, BLOCK_DIM)
    tl.atomic_add(pointers, d_v, mask=mask, sem="relaxed")
