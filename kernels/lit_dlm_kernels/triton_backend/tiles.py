# mypy: allow-untyped-defs, allow-incomplete-defs
"""Steps on one tile that the kernels for training and for decoding share."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def accumulate(out, peak, total, scores, v):
    """One step of the online softmax: out = Σ 2^(score − peak) · v and total = Σ 2^(score − peak)."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    # A query that has seen no key yet would compute −∞ − (−∞).
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    weights = tl.exp2(scores - shift[:, None])
    decay = tl.exp2(peak - shift)
    total = total * decay + tl.sum(weights, 1)
    return tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee"), new_peak, total


@triton.jit
def hide_unseen(scores, ranges, keys, KEY_AXIS: tl.constexpr):
    keys = tl.expand_dims(keys, 1 - KEY_AXIS)
    in_first = (tl.expand_dims(ranges[0], KEY_AXIS) <= keys) & (keys < tl.expand_dims(ranges[1], KEY_AXIS))
    in_second = (tl.expand_dims(ranges[2], KEY_AXIS) <= keys) & (keys < tl.expand_dims(ranges[3], KEY_AXIS))
    return tl.where(in_first | in_second, scores, float("-inf"))


@triton.jit
def address_tile(X, strides, row, head, tile, length, TILE: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers [TILE, WIDTH] to a tile of X, and which of its tokens exist [TILE, 1]."""
    corner = X + row * strides[0] + head * strides[1] + tile.to(tl.int64) * TILE * strides[2]
    tokens = tl.arange(0, TILE)[:, None]
    return corner + (tokens * strides[2] + tl.arange(0, WIDTH)[None, :]), tokens < length - tile * TILE


@triton.jit
def load_tile(
    X, strides, row, head, tile, length,
    TILE: tl.constexpr, HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr, MAY_OVERHANG: tl.constexpr,
):  # fmt: skip
    """A tile of X, padded with zeros to [TILE, WIDTH]."""
    pointers, exists = address_tile(X, strides, row, head, tile, length, TILE, WIDTH)
    if MAY_OVERHANG or HEAD_SIZE < WIDTH:
        values = tl.load(pointers, exists & (tl.arange(0, WIDTH)[None, :] < HEAD_SIZE), other=0.0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def store_tile(X, strides, row, head, tile, length, values, HEAD_SIZE: tl.constexpr):
    pointers, exists = address_tile(X, strides, row, head, tile, length, values.shape[0], values.shape[1])
    in_head = tl.arange(0, values.shape[1])[None, :] < HEAD_SIZE
    tl.store(pointers, values.to(X.dtype.element_ty), exists & in_head)
