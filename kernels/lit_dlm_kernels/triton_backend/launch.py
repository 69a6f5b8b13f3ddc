"""Allocate the results, launch the kernels, and join them to autograd."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_dlm_kernels.spans import Spans
from lit_dlm_kernels.triton_backend import kernels
from lit_dlm_kernels.triton_backend.configs import LARGE_SHARED_MEMORY, MIN_TILE, Config, choose_configs
from lit_dlm_kernels.triton_backend.tile_lists import key_tile_lists, query_tile_lists

INTERPRETED = not isinstance(kernels.forward, triton.JITFunction)
# Offsets within a tile of up to 128 tokens must fit 32 bits.
MAX_TOKEN_STRIDE = 2**31 // 128


class TritonAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
        q, k, v = map(_addressable, (q, k, v))
        configs = choose_configs(q.element_size(), q.shape[3], q.shape[2], shared_memory(q.device))
        out = _empty_by_token(q)
        log_sum_exp = q.new_empty(q.shape[:3], dtype=torch.float32)
        _launch(kernels.forward, configs.forward, (q, k, v, out), (log_sum_exp,), spans, scale)
        ctx.save_for_backward(q, k, v, out, log_sum_exp)
        ctx.spans, ctx.scale, ctx.configs = spans, scale, configs
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sum_exp = ctx.saved_tensors
        spans, scale, configs = ctx.spans, ctx.scale, ctx.configs
        d_out = _addressable(d_out)
        dq, dk, dv = map(_empty_by_token, (q, k, v))
        per_query = (log_sum_exp, torch.empty_like(log_sum_exp))
        _launch(kernels.query_gradient, configs.query_gradient, (q, k, v, out, d_out, dq), per_query, spans, scale)
        _launch(kernels.key_gradient, configs.key_gradient, (q, k, v, d_out, dk, dv), per_query, spans, scale)
        return dq, dk, dv, None, None


def shared_memory(device: torch.device) -> int:
    """The bytes that one program may use. The interpreter takes the settings of the large GPUs."""
    if device.type != "cuda":
        return LARGE_SHARED_MEMORY
    return getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 0)


def _launch(
    kernel: Any,
    config: Config,
    tensors: tuple[Tensor, ...],
    per_query: tuple[Tensor, ...],
    spans: Spans,
    scale: float,
) -> None:
    """Run one program for each list of tiles and each head. `tensors` starts with q and k."""
    q, k = tensors[:2]
    _, heads, query_length, head_size = q.shape
    _, kv_heads, key_length, _ = k.shape
    make_lists, owners = (query_tile_lists, kv_heads) if kernel is kernels.key_gradient else (key_tile_lists, heads)
    lists = spans.cached(make_lists, config.query_tile, config.key_tile)
    with torch.cuda.device_of(q):
        kernel[(lists.shape[0] * lists.shape[1] * owners,)](
            *tensors,
            *(x.stride()[:3] for x in tensors),
            *per_query,
            spans.cached(_ranges_by_bound),
            lists,
            float(scale),
            heads,
            heads // kv_heads,
            query_length,
            key_length,
            HEAD_SIZE=head_size,
            WIDTH=max(MIN_TILE, triton.next_power_of_2(head_size)),
            QUERY_TILE=config.query_tile,
            KEY_TILE=config.key_tile,
            num_warps=config.warps,
            num_stages=config.stages,
            enable_fp_fusion=True,
        )


def _ranges_by_bound(spans: Spans) -> Tensor:
    """int32 [B, 4, Tq], so that a tile reads each bound as one contiguous vector."""
    return spans.ranges.mT.int().contiguous()


def _addressable(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 and x.stride(2) < MAX_TOKEN_STRIDE else x.contiguous()


def _empty_by_token(like: Tensor) -> Tensor:
    """[B, H, T, D] stored as [B, T, H, D], which the projections then read without a copy."""
    return torch.empty_permuted(like.shape, (0, 2, 1, 3), dtype=like.dtype, device=like.device)
