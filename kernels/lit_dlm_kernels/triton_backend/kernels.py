# mypy: allow-untyped-defs, allow-incomplete-defs
"""Flash attention that walks lists of tiles (see `tile_lists`) and masks only the edge tiles.

    S = scale · QKᵀ     P = softmax(S)      O = PV          δ = rowsum(dO ∘ O)
    dS = P ∘ (dO Vᵀ − δ)     dQ = scale · dS K     dK = scale · dSᵀ Q     dV = Pᵀ dO

Scores and their log-sum-exp are in base 2, which the hardware exponentiates directly. A tensor
[B, heads, T, D] comes with the strides of its first three axes; the last has stride 1. The offset
of a tile is 64-bit, and offsets within it are 32-bit. `log_sum_exp` and `delta` are dense [B, H, Tq].
"""

import triton
import triton.language as tl

from lit_dlm_kernels.triton_backend.tiles import LOG2_E, accumulate, hide_unseen, load_tile, store_tile

# A new length or head count must not compile a new kernel.
kernel = triton.jit(do_not_specialize=["heads", "group_size", "query_length", "key_length"])


@kernel
def forward(
    Q, K, V, Out, q_strides, k_strides, v_strides, out_strides, LogSumExp,
    Ranges, Lists, scale, heads, group_size, query_length, key_length,
    HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr, QUERY_TILE: tl.constexpr, KEY_TILE: tl.constexpr,
):  # fmt: skip
    """One program for each query tile of each head, with an online softmax over its key tiles."""
    query_tiles = tl.cdiv(query_length, QUERY_TILE)
    row, head, tile = _locate(heads, query_tiles, LAST_FIRST=True)
    tile_list = Lists + (row * query_tiles + tile) * (2 + tl.cdiv(key_length, KEY_TILE))
    queries = tile * QUERY_TILE + tl.arange(0, QUERY_TILE)
    ranges = _load_ranges(Ranges, row, queries, query_length)
    q = load_tile(Q, q_strides, row, head, tile, query_length, QUERY_TILE, HEAD_SIZE, WIDTH, True)
    kv_head = head // group_size

    peak = tl.full([QUERY_TILE], float("-inf"), tl.float32)
    total = tl.zeros([QUERY_TILE], tl.float32)
    out = tl.zeros([QUERY_TILE, WIDTH], tl.float32)
    for EDGE in tl.static_range(2):
        first, last = _list_bounds(tile_list, EDGE)
        for entry in range(first, last):
            key_tile = tl.load(tile_list + entry)
            k = load_tile(K, k_strides, row, kv_head, key_tile, key_length, KEY_TILE, HEAD_SIZE, WIDTH, EDGE)
            v = load_tile(V, v_strides, row, kv_head, key_tile, key_length, KEY_TILE, HEAD_SIZE, WIDTH, EDGE)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
            if EDGE:
                scores = hide_unseen(scores, ranges, key_tile * KEY_TILE + tl.arange(0, KEY_TILE), 1)
            out, peak, total = accumulate(out, peak, total, scores, v)

    sees_nothing = total == 0
    total = tl.where(sees_nothing, 1.0, total)
    log_sum_exp = tl.where(sees_nothing, 0.0, peak + tl.log2(total))
    store_tile(Out, out_strides, row, head, tile, query_length, out / total[:, None], HEAD_SIZE)
    tl.store(LogSumExp + (row * heads + head) * query_length + queries, log_sum_exp, queries < query_length)


@kernel
def query_gradient(
    Q, K, V, Out, DOut, DQ, q_strides, k_strides, v_strides, out_strides, d_out_strides, dq_strides,
    LogSumExp, Delta, Ranges, Lists, scale, heads, group_size, query_length, key_length,
    HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr, QUERY_TILE: tl.constexpr, KEY_TILE: tl.constexpr,
):  # fmt: skip
    """One program for each query tile of each head. It also writes δ, which `key_gradient` reads."""
    query_tiles = tl.cdiv(query_length, QUERY_TILE)
    row, head, tile = _locate(heads, query_tiles, LAST_FIRST=True)
    tile_list = Lists + (row * query_tiles + tile) * (2 + tl.cdiv(key_length, KEY_TILE))
    queries = tile * QUERY_TILE + tl.arange(0, QUERY_TILE)
    ranges = _load_ranges(Ranges, row, queries, query_length)
    q = load_tile(Q, q_strides, row, head, tile, query_length, QUERY_TILE, HEAD_SIZE, WIDTH, True)
    out = load_tile(Out, out_strides, row, head, tile, query_length, QUERY_TILE, HEAD_SIZE, WIDTH, True)
    d_out = load_tile(DOut, d_out_strides, row, head, tile, query_length, QUERY_TILE, HEAD_SIZE, WIDTH, True)
    kv_head = head // group_size

    per_query = (row * heads + head) * query_length + queries
    log_sum_exp = tl.load(LogSumExp + per_query, queries < query_length, other=0.0)
    delta = tl.sum(d_out.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(Delta + per_query, delta, queries < query_length)

    dq = tl.zeros([QUERY_TILE, WIDTH], tl.float32)
    for EDGE in tl.static_range(2):
        first, last = _list_bounds(tile_list, EDGE)
        for entry in range(first, last):
            key_tile = tl.load(tile_list + entry)
            k = load_tile(K, k_strides, row, kv_head, key_tile, key_length, KEY_TILE, HEAD_SIZE, WIDTH, EDGE)
            v = load_tile(V, v_strides, row, kv_head, key_tile, key_length, KEY_TILE, HEAD_SIZE, WIDTH, EDGE)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
            if EDGE:
                scores = hide_unseen(scores, ranges, key_tile * KEY_TILE + tl.arange(0, KEY_TILE), 1)
            weights = tl.exp2(scores - log_sum_exp[:, None])
            d_scores = weights * (tl.dot(d_out, tl.trans(v), input_precision="ieee") - delta[:, None])
            dq = tl.dot(d_scores.to(k.dtype), k, dq, input_precision="ieee")
    store_tile(DQ, dq_strides, row, head, tile, query_length, dq * scale, HEAD_SIZE)


@kernel
def key_gradient(
    Q, K, V, DOut, DK, DV, q_strides, k_strides, v_strides, d_out_strides, dk_strides, dv_strides,
    LogSumExp, Delta, Ranges, Lists, scale, heads, group_size, query_length, key_length,
    HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr, QUERY_TILE: tl.constexpr, KEY_TILE: tl.constexpr,
):  # fmt: skip
    """One program for each key tile of each key head, so it alone writes that tile of dK and dV.

    It works on transposed scores, [keys, queries].
    """
    key_tiles = tl.cdiv(key_length, KEY_TILE)
    row, kv_head, tile = _locate(heads // group_size, key_tiles, LAST_FIRST=False)
    tile_list = Lists + (row * key_tiles + tile) * (2 + tl.cdiv(query_length, QUERY_TILE))
    keys = tile * KEY_TILE + tl.arange(0, KEY_TILE)
    k = load_tile(K, k_strides, row, kv_head, tile, key_length, KEY_TILE, HEAD_SIZE, WIDTH, True)
    v = load_tile(V, v_strides, row, kv_head, tile, key_length, KEY_TILE, HEAD_SIZE, WIDTH, True)

    dk = tl.zeros([KEY_TILE, WIDTH], tl.float32)
    dv = tl.zeros([KEY_TILE, WIDTH], tl.float32)
    for EDGE in tl.static_range(2):
        first, last = _list_bounds(tile_list, EDGE)
        # One loop over query tiles and the heads of the group, so that loads are pipelined across both.
        for step in range(first * group_size, last * group_size):
            q_tile = tl.load(tile_list + step // group_size)
            head = kv_head * group_size + step % group_size
            queries = q_tile * QUERY_TILE + tl.arange(0, QUERY_TILE)
            q = load_tile(Q, q_strides, row, head, q_tile, query_length, QUERY_TILE, HEAD_SIZE, WIDTH, EDGE)
            d_out = load_tile(DOut, d_out_strides, row, head, q_tile, query_length, QUERY_TILE, HEAD_SIZE, WIDTH, EDGE)
            per_query = (row * heads + head) * query_length + queries
            log_sum_exp = tl.load(LogSumExp + per_query, queries < query_length, other=0.0)
            delta = tl.load(Delta + per_query, queries < query_length, other=0.0)
            scores = tl.dot(k, tl.trans(q), input_precision="ieee") * (scale * LOG2_E)
            if EDGE:
                scores = hide_unseen(scores, _load_ranges(Ranges, row, queries, query_length), keys, 0)
            weights = tl.exp2(scores - log_sum_exp[None, :])
            dv = tl.dot(weights.to(q.dtype), d_out, dv, input_precision="ieee")
            d_scores = weights * (tl.dot(v, tl.trans(d_out), input_precision="ieee") - delta[None, :])
            dk = tl.dot(d_scores.to(q.dtype), q, dk, input_precision="ieee")
    store_tile(DK, dk_strides, row, kv_head, tile, key_length, dk * scale, HEAD_SIZE)
    store_tile(DV, dv_strides, row, kv_head, tile, key_length, dv, HEAD_SIZE)


@triton.jit
def _locate(heads, tiles, LAST_FIRST: tl.constexpr):
    """This program's row, head and tile. The grid has one axis, as the others end at 65,535.

    Late queries and early keys have the longest lists. Starting them first shortens the tail.
    """
    program = tl.program_id(0)
    tile = program % tiles
    if LAST_FIRST:
        tile = tiles - 1 - tile
    return (program // tiles // heads).to(tl.int64), (program // tiles % heads).to(tl.int64), tile


@triton.jit
def _list_bounds(tile_list, EDGE: tl.constexpr):
    """Where in a list its edge tiles are, or else its full tiles."""
    first = tl.load(tile_list) if EDGE else 0
    return 2 + first, 2 + tl.load(tile_list + EDGE)


@triton.jit
def _load_ranges(Ranges, row, queries, query_length):
    """Four vectors from Ranges [B, 4, Tq]. Queries past the end see nothing."""
    pointers = Ranges + row * 4 * query_length + queries
    exists = queries < query_length
    return (
        tl.load(pointers, exists, other=0),
        tl.load(pointers + query_length, exists, other=0),
        tl.load(pointers + 2 * query_length, exists, other=0),
        tl.load(pointers + 3 * query_length, exists, other=0),
    )
