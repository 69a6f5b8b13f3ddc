"""Allocate the results, launch the kernels, and join them to autograd."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_dlm_kernels.spans import Spans
from lit_dlm_kernels.tensors import empty_by_token
from lit_dlm_kernels.triton_backend import kernels
from lit_dlm_kernels.triton_backend.configs import MAX_DECODE_QUERIES, Config, configs_on, padded_width
from lit_dlm_kernels.triton_backend.decode import decode_attention
from lit_dlm_kernels.triton_backend.tile_lists import forward_lists, training_lists

INTERPRETED = not isinstance(kernels.forward, triton.JITFunction)
# Offsets within a tile of up to 128 tokens must fit 32 bits.
MAX_TOKEN_STRIDE = 2**31 // 128


class TritonAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
        ctx.lists, ctx.scale = spans.cached(training_lists, configs_on(q.device, q.dtype, q.shape[3])), scale
        out, log_sum_exp = forward(q, k, v, ctx.lists, scale)
        ctx.save_for_backward(q, k, v, out, log_sum_exp)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sum_exp = ctx.saved_tensors
        return *backward(d_out, q, k, v, out, log_sum_exp, ctx.lists, ctx.scale), None, None


def infer(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
    """The output, when no gradient is needed."""
    if q.shape[2] <= MAX_DECODE_QUERIES:
        q, k, v = map(_addressable, (q, k, v))
        return decode_attention(q, k, v, spans.ranges, scale)
    return forward(q, k, v, spans.cached(forward_lists, configs_on(q.device, q.dtype, q.shape[3])), scale)[0]


def forward(q: Tensor, k: Tensor, v: Tensor, lists: list[Tensor], scale: float) -> tuple[Tensor, Tensor]:
    """The output and the base-2 log-sum-exp [B, H, Tq], given `forward_lists` or `training_lists`."""
    q, k, v = map(_addressable, (q, k, v))
    config = configs_on(q.device, q.dtype, q.shape[3]).forward
    out = empty_by_token(q)
    log_sum_exp = q.new_empty(q.shape[:3], dtype=torch.float32)
    _launch(kernels.forward, config, (q, k, v, out), (log_sum_exp, lists[0]), lists[1], scale)
    return out, log_sum_exp


def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum_exp: Tensor, lists: list[Tensor], scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv, given `training_lists`."""
    d_out, q, k, v = map(_addressable, (d_out, q, k, v))
    configs = configs_on(q.device, q.dtype, q.shape[3])
    ranges, _, key_tiles, query_tiles = lists
    dq, dk, dv = map(empty_by_token, (q, k, v))
    per_query = (log_sum_exp, torch.empty_like(log_sum_exp), ranges)
    _launch(kernels.query_gradient, configs.query_gradient, (q, k, v, out, d_out, dq), per_query, key_tiles, scale)
    _launch(kernels.key_gradient, configs.key_gradient, (q, k, v, d_out, dk, dv), per_query, query_tiles, scale)
    return dq, dk, dv


def _launch(
    kernel: Any, config: Config, tensors: tuple[Tensor, ...], per_query: tuple[Tensor, ...], lists: Tensor, scale: float
) -> None:
    """Run one program for each list of tiles and each head. `tensors` starts with q and k."""
    q, k = tensors[:2]
    batch, heads, query_length, head_size = q.shape
    _, kv_heads, key_length, _ = k.shape
    if kernel is kernels.key_gradient:
        programs = batch * kv_heads * triton.cdiv(key_length, config.key_tile)
    else:
        programs = batch * heads * triton.cdiv(query_length, config.query_tile)
    with torch.cuda.device_of(q):
        kernel[(programs,)](
            *tensors,
            *(x.stride()[:3] for x in tensors),
            *per_query,
            lists,
            float(scale),
            heads,
            heads // kv_heads,
            query_length,
            key_length,
            HEAD_SIZE=head_size,
            WIDTH=padded_width(head_size),
            QUERY_TILE=config.query_tile,
            KEY_TILE=config.key_tile,
            num_warps=config.warps,
            num_stages=config.stages,
            enable_fp_fusion=True,
        )


def _addressable(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 and x.stride(2) < MAX_TOKEN_STRIDE else x.contiguous()
