# mypy: allow-untyped-defs, allow-incomplete-defs
"""From the QKV projection to the queries and the cache: per-head norms, rotation and the write, in one kernel."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lit_dlm_kernels.decoder.launching import launch_settings, let_next_start, wait
from lit_dlm_kernels.decoder.options import Options
from lit_dlm_kernels.decoder.parts import load_sum
from lit_dlm_kernels.sizes import cdiv, power_of_two

TILE = 512  # pairs of channels for each program


class Rotation(NamedTuple):
    cos: Tensor  # [N, D / 2] in fp32
    sin: Tensor
    scale: float  # of rotated queries and keys, as in YaRN
    query_scales: Tensor | None  # [N] in fp32


def rotate_and_store(
    parts: Tensor,
    rotation: Rotation,
    norm_weights: Tensor | None,
    eps: float,
    keys: Tensor,
    values: Tensor,
    places: Tensor,
    options: Options,
) -> Tensor:
    """Write keys and values to `places` [N] of the cache [Hkv, places, D], and return the queries [N, H, D].

    `parts` is [splits, N, (H + 2 Hkv) D], and `norm_weights` is [2, D]: those of the queries, then of the keys.
    """
    (splits, tokens, outputs), (kv_heads, head_stride, size) = parts.shape, keys.shape
    heads, width = outputs // size - 2 * kv_heads, power_of_two(size // 2)
    q, rows = keys.new_empty(tokens, heads, size), TILE // width
    rotate[(cdiv(tokens * (heads + 2 * kv_heads), rows),)](
        parts, norm_weights, rotation.cos, rotation.sin, rotation.query_scales, places, q, keys, values,
        tokens, head_stride, float(rotation.scale), float(eps), heads, kv_heads, size, splits, rows, width,
        **launch_settings(options),
    )  # fmt: skip
    return q


@triton.jit(do_not_specialize=["tokens", "head_stride"], do_not_specialize_on_alignment=["Places"])
def rotate(
    Parts, NormWeights, Cos, Sin, QueryScales, Places, Q, Keys, Values, tokens, head_stride, scale, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A row of the tile is one head of one token: a query, a key or a value."""
    let_next_start(OVERLAP)
    all_heads: tl.constexpr = HEADS + 2 * KV_HEADS
    half: tl.constexpr = SIZE // 2
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    token, head, channel = (row // all_heads).to(tl.int64), row % all_heads, tl.arange(0, WIDTH)[None, :]
    inside = (token < tokens) & (channel < half)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    wait(OVERLAP)

    source, part_stride = Parts + row.to(tl.int64) * SIZE + channel, tokens.to(tl.int64) * (all_heads * SIZE)
    low, high = load_sum(source, part_stride, inside, SPLITS), load_sum(source + half, part_stride, inside, SPLITS)
    cos = tl.load(Cos + token * half + channel, inside, other=0.0) * scale
    sin = tl.load(Sin + token * half + channel, inside, other=0.0) * scale
    place = tl.load(Places + token, token < tokens, other=0)
    value_row = (head - HEADS - KV_HEADS).to(tl.int64) * head_stride + place
    _store_halves(Values + value_row * SIZE + channel, low, high, inside & is_value, half)

    if NormWeights is not None:
        weights = NormWeights + tl.where(is_query, 0, 1) * SIZE + channel
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + eps)[:, None]
        low *= inverse_rms * tl.load(weights, inside, other=0.0).to(tl.float32)
        high *= inverse_rms * tl.load(weights + half, inside, other=0.0).to(tl.float32)
    low, high = low * cos - high * sin, high * cos + low * sin
    key_row = (head - HEADS).to(tl.int64) * head_stride + place
    is_key = (head >= HEADS) & (head < HEADS + KV_HEADS)
    _store_halves(Keys + key_row * SIZE + channel, low, high, inside & is_key, half)

    if QueryScales is not None:
        query_scale = tl.load(QueryScales + token, token < tokens, other=0.0)
        low, high = low * query_scale, high * query_scale
    _store_halves(Q + (token * HEADS + head) * SIZE + channel, low, high, inside & is_query, half)


@triton.jit
def _store_halves(pointers, low, high, mask, HALF: tl.constexpr):
    tl.store(pointers, low.to(pointers.dtype.element_ty), mask)
    tl.store(pointers + HALF, high.to(pointers.dtype.element_ty), mask)
