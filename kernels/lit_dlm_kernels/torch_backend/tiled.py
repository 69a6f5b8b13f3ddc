"""Training: a few dense attention calls, each on a batch of gathered tiles or on a shared prefix."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_dlm_kernels.spans import Spans
from lit_dlm_kernels.torch_backend import dense
from lit_dlm_kernels.torch_backend.plan import TilePlan, plan_tiles


class TiledAttention(torch.autograd.Function):
    """The backward pass gathers the keys again, and adds their gradients into one buffer.

    Autograd would keep every gathered key, and allocate a full-size gradient for every gather.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
        out, log_sum_exp = tiled_forward(q, k, v, spans, scale)
        ctx.save_for_backward(q, k, v, out, log_sum_exp)
        ctx.spans, ctx.scale = spans, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sum_exp = ctx.saved_tensors
        return *tiled_backward(d_out, q, k, v, out, log_sum_exp, ctx.spans, ctx.scale), None, None


def tiled_forward(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> tuple[Tensor, Tensor]:
    """The output [B, H, Tq, D] and the log-sum-exp of the scores [B, H, Tq]."""
    q, k, v = map(_with_dense_heads, (q, k, v))
    with torch.autocast(q.device.type, enabled=False):
        return _forward(q, k, v, spans.cached(plan_tiles, q.dtype), scale)


def tiled_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, spans: Spans, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv."""
    q, k, v = map(_with_dense_heads, (q, k, v))
    with torch.autocast(q.device.type, enabled=False):
        return _backward(d_out, q, k, v, out, lse, spans.cached(plan_tiles, q.dtype), scale)


def _forward(q: Tensor, k: Tensor, v: Tensor, plan: TilePlan, scale: float) -> tuple[Tensor, Tensor]:
    attend = dense.fused_cpu_forward if q.is_cpu else dense.portable_forward
    q_tiles, k_tokens, v_tokens = _to_tiles(q, plan.tile_size), _to_tokens(k), _to_tokens(v)
    out_tiles = torch.zeros_like(q_tiles)
    lse_tiles = q.new_zeros(q_tiles.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))
    for batch in plan.batches:
        keys, mask = batch.keys_and_mask()
        k_part, v_part = (_gather_keys(x, keys, batch.width) for x in (k_tokens, v_tokens))
        out_part, lse_part = attend(_gather_tiles(q_tiles, batch.tiles), k_part, v_part, mask, scale)
        out_tiles.index_copy_(0, batch.tiles, out_part.transpose(1, 2))
        lse_tiles.index_copy_(0, batch.tiles, lse_part.transpose(1, 2))

    out, lse = _to_heads(out_tiles, q.shape), _to_heads(lse_tiles, q.shape[:-1])
    for rows, columns in plan.prefixes:
        out_part, lse_part = attend(q[rows], k[columns], v[columns], None, scale)
        # Softmaxes over disjoint keys merge in proportion to their sums of exponentials.
        out[rows].lerp_(out_part, (lse_part - lse[rows]).sigmoid().unsqueeze(-1).to(out.dtype))
        lse[rows] = lse[rows].logaddexp(lse_part)
    return out, lse


def _backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, plan: TilePlan, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Given the merged output and log-sum-exp, each part of the plan adds its own share of the gradients."""
    differentiate = dense.fused_cpu_backward if q.is_cpu else dense.portable_backward
    d_out_tiles, q_tiles, out_tiles, lse_tiles = (_to_tiles(x, plan.tile_size) for x in (d_out, q, out, lse))
    k_tokens, v_tokens = _to_tokens(k), _to_tokens(v)
    dq_tiles = torch.zeros_like(q_tiles)
    # A key's gradient is a sum over many tiles, which 16 bits would round away.
    dk_tokens, dv_tokens = (torch.zeros_like(k_tokens, dtype=lse.dtype) for _ in range(2))
    for batch in plan.batches:
        keys, mask = batch.keys_and_mask()
        dq_part, dk_part, dv_part = differentiate(
            _gather_tiles(d_out_tiles, batch.tiles),
            _gather_tiles(q_tiles, batch.tiles),
            _gather_keys(k_tokens, keys, batch.width),
            _gather_keys(v_tokens, keys, batch.width),
            _gather_tiles(out_tiles, batch.tiles),
            _gather_tiles(lse_tiles, batch.tiles),
            mask,
            scale,
        )
        dq_tiles.index_copy_(0, batch.tiles, dq_part.transpose(1, 2))
        dk_tokens.index_add_(0, keys, _to_tokens(dk_part).to(lse.dtype))
        dv_tokens.index_add_(0, keys, _to_tokens(dv_part).to(lse.dtype))

    dq, dk, dv = _to_heads(dq_tiles, q.shape), _to_heads(dk_tokens, k.shape), _to_heads(dv_tokens, v.shape)
    for rows, columns in plan.prefixes:
        dq_part, dk_part, dv_part = differentiate(
            d_out[rows], q[rows], k[columns], v[columns], out[rows], lse[rows], None, scale
        )
        dq[rows].add_(dq_part)
        dk[columns].add_(dk_part)
        dv[columns].add_(dv_part)
    return dq, dk.to(k.dtype), dv.to(v.dtype)


def _with_dense_heads(x: Tensor) -> Tensor:
    """The fused CPU kernel assumes, without checking, that the last axis has stride 1."""
    return x if x.stride(-1) == 1 else x.contiguous()


def _to_tokens(x: Tensor) -> Tensor:
    """[B, H, T, D] → [B · T, H, D]. This is how the projections store it, so it is usually a view."""
    return x.transpose(1, 2).contiguous().flatten(0, 1)


def _to_tiles(x: Tensor, tile_size: int) -> Tensor:
    """[B, H, T, ...] → [B · tiles, tile_size, H, ...], padded with zeros."""
    x = x.transpose(1, 2)
    if padding := -x.shape[1] % tile_size:
        x = torch.cat([x, x.new_zeros(len(x), padding, *x.shape[2:])], dim=1)
    return x.contiguous().view(-1, tile_size, *x.shape[2:])


def _to_heads(x: Tensor, shape: torch.Size) -> Tensor:
    """Tokens or tiles → a view of shape [B, H, T, ...]."""
    batch, heads, length, *rest = shape
    return x.view(batch, -1, heads, *rest)[:, :length].transpose(1, 2)


def _gather_tiles(x: Tensor, tiles: Tensor) -> Tensor:
    """Tiles → [n, H, tile_size, ...]."""
    return x.index_select(0, tiles).transpose(1, 2)


def _gather_keys(x: Tensor, keys: Tensor, width: int) -> Tensor:
    """Tokens → [n, Hkv, width, D]."""
    return x.index_select(0, keys).unflatten(0, (-1, width)).transpose(1, 2)
