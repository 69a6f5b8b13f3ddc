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

LOG2_E = tl.constexpr(1.4426950408889634)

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
    q = _load(Q, q_strides, row, head, tile, query_length, QUERY_TILE, HEAD_SIZE, WIDTH, True)
    kv_head = head // group_size

    peak = tl.full([QUERY_TILE], float("-inf"), tl.float32)
    total = tl.zeros([QUERY_TILE], tl.float32)
    out = tl.zeros([QUERY_TILE, WIDTH], tl.float32)
    for EDGE in tl.static_range(2):
        first, last = _list_bounds(tile_list, EDGE)
        for entry in range(first, last):
            key_tile = tl.load(tile_list + entry)
            k = _load(K, k_strides, row, kv_head, key_tile, key_length, KEY_TILE, HEAD_SIZE, WIDTH, EDGE)
            v = _load(V, v_strides, row, kv_head, key_tile, key_length, KEY_TILE, HEAD_SIZE, WIDTH, EDGE)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
            if EDGE:
                scores = _hide_unseen(scores, ranges, key_tile * KEY_TILE + tl.arange(0, KEY_TILE), 1)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            # A query that has seen no key yet would compute −∞ − (−∞).
            shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
            weights = tl.exp2(scores - shift[:, None])
            decay = tl.exp2(peak - shift)
            total = total * decay + tl.sum(weights, 1)
            out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee")
            peak = new_peak

    sees_nothing = total == 0
    total = tl.where(sees_nothing, 1.0, total)
    log_sum_exp = tl.where(sees_nothing, 0.0, peak + tl.log2(total))
    _store(Out, out_strides, row, head, tile, query_length, out / total[:, None], HEAD_SIZE)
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
    q = _load(Q, q_strides, row, head, tile, query_length, QUERY_TILE, HEAD_SIZE, WIDTH, True)
    out = _load(Out, out_strides, row, head, tile, query_length, QUERY_TILE, HEAD_SIZE, WIDTH, True)
    d_out = _load(DOut, d_out_strides, row, head, tile, query_length, QUERY_TILE, HEAD_SIZE, WIDTH, True)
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
            k = _load(K, k_strides, row, kv_head, key_tile, key_length, KEY_TILE, HEAD_SIZE, WIDTH, EDGE)
            v = _load(V, v_strides, row, kv_head, key_tile, key_length, KEY_TILE, HEAD_SIZE, WIDTH, EDGE)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
            if EDGE:
                scores = _hide_unseen(scores, ranges, key_tile * KEY_TILE + tl.arange(0, KEY_TILE), 1)
            weights = tl.exp2(scores - log_sum_exp[:, None])
            d_scores = weights * (tl.dot(d_out, tl.trans(v), input_precision="ieee") - delta[:, None])
            dq = tl.dot(d_scores.to(k.dtype), k, dq, input_precision="ieee")
    _store(DQ, dq_strides, row, head, tile, query_length, dq * scale, HEAD_SIZE)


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
    k = _load(K, k_strides, row, kv_head, tile, key_length, KEY_TILE, HEAD_SIZE, WIDTH, True)
    v = _load(V, v_strides, row, kv_head, tile, key_length, KEY_TILE, HEAD_SIZE, WIDTH, True)

    dk = tl.zeros([KEY_TILE, WIDTH], tl.float32)
    dv = tl.zeros([KEY_TILE, WIDTH], tl.float32)
    for EDGE in tl.static_range(2):
        first, last = _list_bounds(tile_list, EDGE)
        # One loop over query tiles and the heads of the group, so that loads are pipelined across both.
        for step in range(first * group_size, last * group_size):
            q_tile = tl.load(tile_list + step // group_size)
            head = kv_head * group_size + step % group_size
            queries = q_tile * QUERY_TILE + tl.arange(0, QUERY_TILE)
            q = _load(Q, q_strides, row, head, q_tile, query_length, QUERY_TILE, HEAD_SIZE, WIDTH, EDGE)
            d_out = _load(DOut, d_out_strides, row, head, q_tile, query_length, QUERY_TILE, HEAD_SIZE, WIDTH, EDGE)
            per_query = (row * heads + head) * query_length + queries
            log_sum_exp = tl.load(LogSumExp + per_query, queries < query_length, other=0.0)
            delta = tl.load(Delta + per_query, queries < query_length, other=0.0)
            scores = tl.dot(k, tl.trans(q), input_precision="ieee") * (scale * LOG2_E)
            if EDGE:
                scores = _hide_unseen(scores, _load_ranges(Ranges, row, queries, query_length), keys, 0)
            weights = tl.exp2(scores - log_sum_exp[None, :])
            dv = tl.dot(weights.to(q.dtype), d_out, dv, input_precision="ieee")
            d_scores = weights * (tl.dot(v, tl.trans(d_out), input_precision="ieee") - delta[None, :])
            dk = tl.dot(d_scores.to(q.dtype), q, dk, input_precision="ieee")
    _store(DK, dk_strides, row, kv_head, tile, key_length, dk * scale, HEAD_SIZE)
    _store(DV, dv_strides, row, kv_head, tile, key_length, dv, HEAD_SIZE)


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


@triton.jit
def _hide_unseen(scores, ranges, keys, KEY_AXIS: tl.constexpr):
    keys = tl.expand_dims(keys, 1 - KEY_AXIS)
    in_first = (tl.expand_dims(ranges[0], KEY_AXIS) <= keys) & (keys < tl.expand_dims(ranges[1], KEY_AXIS))
    in_second = (tl.expand_dims(ranges[2], KEY_AXIS) <= keys) & (keys < tl.expand_dims(ranges[3], KEY_AXIS))
    return tl.where(in_first | in_second, scores, float("-inf"))


@triton.jit
def _address(X, strides, row, head, tile, length, TILE: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers [TILE, WIDTH] to a tile of X, and which of its tokens exist [TILE, 1]."""
    corner = X + row * strides[0] + head * strides[1] + tile.to(tl.int64) * TILE * strides[2]
    tokens = tl.arange(0, TILE)[:, None]
    return corner + (tokens * strides[2] + tl.arange(0, WIDTH)[None, :]), tokens < length - tile * TILE


@triton.jit
def _load(
    X, strides, row, head, tile, length,
    TILE: tl.constexpr, HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr, MAY_OVERHANG: tl.constexpr,
):  # fmt: skip
    """A tile of X, padded with zeros to [TILE, WIDTH]."""
    pointers, exists = _address(X, strides, row, head, tile, length, TILE, WIDTH)
    if MAY_OVERHANG or HEAD_SIZE < WIDTH:
        values = tl.load(pointers, exists & (tl.arange(0, WIDTH)[None, :] < HEAD_SIZE), other=0.0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def _store(X, strides, row, head, tile, length, values, HEAD_SIZE: tl.constexpr):
    pointers, exists = _address(X, strides, row, head, tile, length, values.shape[0], values.shape[1])
    in_head = tl.arange(0, values.shape[1])[None, :] < HEAD_SIZE
    tl.store(pointers, values.to(X.dtype.element_ty), exists & in_head)
