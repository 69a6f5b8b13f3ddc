# mypy: allow-untyped-defs, allow-incomplete-defs
"""Decoding: too few queries to fill the GPU, so the keys are split among programs as well.

Split s gives each query a normalised output O_s and the base-2 log-sum-exp L_s of its scores, and

    O = Σ_s 2^(L_s − max L) O_s / Σ_s 2^(L_s − max L)

`Ranges` is dense [B, Tq, 4], `Parts` dense [B, H, Tq, splits, WIDTH] and `PartLogSumExp` dense
[B, H, Tq, splits]. L_s is −∞ where a query sees nothing of a split, and O_s is then never written or read.
Other tensors come as in `kernels`.
"""

import triton
import triton.language as tl

from lit_dlm_kernels.triton_backend.tiles import LOG2_E, accumulate, address_tile, hide_unseen


@triton.jit(do_not_specialize=["heads", "group_size", "query_length", "key_length", "splits"])
def decode(
    Q, K, V, Out, q_strides, k_strides, v_strides, out_strides, Parts, PartLogSumExp,
    Ranges, scale, heads, group_size, query_length, key_length, splits,
    HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr, QUERY_TILE: tl.constexpr, KEY_TILE: tl.constexpr,
):  # fmt: skip
    """One program for each split of each tile of (query, head of the group) pairs. A lone split writes Out."""
    program = tl.program_id(0)
    # Programs that read the same keys are neighbours, so that they meet in the L2 cache.
    tiles = tl.cdiv(query_length * group_size, QUERY_TILE)
    tile, split, group = program % tiles, program // tiles % splits, (program // tiles // splits).to(tl.int64)
    row, kv_head = group // (heads // group_size), group % (heads // group_size)
    pairs = tile * QUERY_TILE + tl.arange(0, QUERY_TILE)
    query, head = (pairs // group_size).to(tl.int64), kv_head * group_size + pairs % group_size
    exists = pairs < query_length * group_size
    channels = tl.arange(0, WIDTH)[None, :]
    in_head = channels < HEAD_SIZE
    q_offsets = row * q_strides[0] + head * q_strides[1] + query * q_strides[2]
    q = tl.load(Q + q_offsets[:, None] + channels, exists[:, None] & in_head, other=0.0)

    bounds = Ranges + (row * query_length + query) * 4
    start1, end1, low1, high1 = _load_range(bounds, exists, key_length)
    start2, end2, low2, high2 = _load_range(bounds + 2, exists, key_length)
    first_tile, before_gap, gap, used = _tiles_in_use(low1, high1, low2, high2, KEY_TILE)
    share = tl.cdiv(used, splits)

    peak = tl.full([QUERY_TILE], float("-inf"), tl.float32)
    total = tl.zeros([QUERY_TILE], tl.float32)
    out = tl.zeros([QUERY_TILE, WIDTH], tl.float32)
    for step in range(split * share, tl.minimum((split + 1) * share, used)):
        key_tile = first_tile + step + tl.where(step < before_gap, 0, gap)
        keys = key_tile * KEY_TILE + tl.arange(0, KEY_TILE)
        in_use = (((low1 <= keys) & (keys < high1)) | ((low2 <= keys) & (keys < high2)))[:, None] & in_head
        k_pointers, _ = address_tile(K, k_strides, row, kv_head, key_tile, key_length, KEY_TILE, WIDTH)
        v_pointers, _ = address_tile(V, v_strides, row, kv_head, key_tile, key_length, KEY_TILE, WIDTH)
        k = tl.load(k_pointers, in_use, other=0.0)
        v = tl.load(v_pointers, in_use, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
        scores = hide_unseen(scores, (start1, end1, start2, end2), keys, 1)
        out, peak, total = accumulate(out, peak, total, scores, v)

    sees_keys = total != 0
    total = tl.where(sees_keys, total, 1.0)
    out = out / total[:, None]
    if splits == 1:
        out_offsets = row * out_strides[0] + head * out_strides[1] + query * out_strides[2]
        tl.store(Out + out_offsets[:, None] + channels, out.to(Out.dtype.element_ty), exists[:, None] & in_head)
    else:
        part = ((row * heads + head) * query_length + query) * splits + split
        tl.store(PartLogSumExp + part, peak + tl.log2(total), exists)
        tl.store(Parts + part[:, None] * WIDTH + channels, out, sees_keys[:, None])


@triton.jit(do_not_specialize=["heads", "query_length", "splits"])
def merge(
    Out, out_strides, Parts, PartLogSumExp, heads, query_length, splits,
    HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """One program for each query of each head."""
    program = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, MAX_SPLITS)
    channels = tl.arange(0, WIDTH)
    part = program * splits + split
    log_sum_exp = tl.load(PartLogSumExp + part, split < splits, other=float("-inf"))
    written = log_sum_exp != float("-inf")
    parts = tl.load(Parts + part[:, None] * WIDTH + channels[None, :], written[:, None], other=0.0)
    peak = tl.max(log_sum_exp, 0)
    weights = tl.exp2(log_sum_exp - tl.where(peak == float("-inf"), 0.0, peak))
    total = tl.sum(weights, 0)
    out = tl.sum(weights[:, None] * parts, 0) / tl.where(total == 0, 1.0, total)

    row, head, query = program // query_length // heads, program // query_length % heads, program % query_length
    offset = row * out_strides[0] + head * out_strides[1] + query * out_strides[2]
    tl.store(Out + offset + channels, out.to(Out.dtype.element_ty), channels < HEAD_SIZE)


@triton.jit
def _load_range(bounds, exists, key_length):
    """One range of each query, and the least range [low, high) that holds them all, or [0, 0)."""
    # Clipped again, since a caller may have overwritten the ranges between replays of a CUDA graph.
    start = tl.minimum(tl.maximum(tl.load(bounds, exists, other=0), 0), key_length).to(tl.int32)
    end = tl.minimum(tl.maximum(tl.load(bounds + 1, exists, other=0), 0), key_length).to(tl.int32)
    high = tl.max(tl.where(start < end, end, 0), 0)
    low = tl.min(tl.where(start < end, start, high), 0)
    return start, end, low, high


@triton.jit
def _tiles_in_use(low1, high1, low2, high2, KEY_TILE: tl.constexpr):
    """The key tiles under two ranges are a run, a gap and a run.

    Returns the first tile, the length of the first run, that of the gap, and that of both runs.
    """
    in_order = low1 <= low2
    first = tl.minimum(low1, low2) // KEY_TILE
    gap_start = tl.cdiv(tl.where(in_order, high1, high2), KEY_TILE)
    gap_end = tl.maximum(tl.maximum(low1, low2) // KEY_TILE, gap_start)
    last = tl.maximum(tl.cdiv(tl.where(in_order, high2, high1), KEY_TILE), gap_end)
    return first, gap_start - first, gap_end - gap_start, gap_start - first + last - gap_end
