"""Training: a few dense attention calls, each on a batch of query tiles and their gathered keys."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_dlm_kernels.spans import Spans
from lit_dlm_kernels.torch_backend import dense
from lit_dlm_kernels.torch_backend.plan import plan_tiles


class TiledAttention(torch.autograd.Function):
    """The backward pass gathers the keys again, and adds their gradients into one buffer.

    Autograd would keep every gathered key, and allocate a full-size gradient for every gather.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
        plan = spans.cached(plan_tiles, q.dtype)
        attend = dense.fused_cpu_forward if q.is_cpu else dense.portable_forward
        q_tiles, k_tokens, v_tokens = _to_tiles(q, plan.tile_size), _to_tokens(k), _to_tokens(v)
        out_tiles = torch.zeros_like(q_tiles)
        log_sum_exps = []
        for batch in plan.batches:
            keys, mask = batch.keys_and_mask()
            out, log_sum_exp = attend(
                _gather_tiles(q_tiles, batch.tiles),
                _gather_keys(k_tokens, keys, batch.width),
                _gather_keys(v_tokens, keys, batch.width),
                mask,
                scale,
            )
            out_tiles.index_copy_(0, batch.tiles, out.transpose(1, 2))
            log_sum_exps.append(log_sum_exp)
        ctx.save_for_backward(q_tiles, k_tokens, v_tokens, out_tiles, *log_sum_exps)
        ctx.plan, ctx.scale, ctx.key_shape = plan, scale, k.shape
        return _to_heads(out_tiles, q.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q_tiles, k_tokens, v_tokens, out_tiles, *log_sum_exps = ctx.saved_tensors
        differentiate = dense.fused_cpu_backward if d_out.is_cpu else dense.portable_backward
        d_out_tiles = _to_tiles(d_out, ctx.plan.tile_size)
        dq_tiles = torch.zeros_like(q_tiles)
        # A key's gradient is a sum over many tiles, which 16 bits would round away.
        precise = torch.promote_types(d_out.dtype, torch.float32)
        dk_tokens, dv_tokens = (torch.zeros_like(k_tokens, dtype=precise) for _ in range(2))
        for batch, log_sum_exp in zip(ctx.plan.batches, log_sum_exps, strict=True):
            keys, mask = batch.keys_and_mask()
            with torch.autocast(d_out.device.type, enabled=False):
                dq, dk, dv = differentiate(
                    _gather_tiles(d_out_tiles, batch.tiles),
                    _gather_tiles(q_tiles, batch.tiles),
                    _gather_keys(k_tokens, keys, batch.width),
                    _gather_keys(v_tokens, keys, batch.width),
                    _gather_tiles(out_tiles, batch.tiles),
                    log_sum_exp,
                    mask,
                    ctx.scale,
                )
            dq_tiles.index_copy_(0, batch.tiles, dq.transpose(1, 2))
            dk_tokens.index_add_(0, keys, _to_tokens(dk).to(precise))
            dv_tokens.index_add_(0, keys, _to_tokens(dv).to(precise))
        dk, dv = (_to_heads(x, ctx.key_shape).to(d_out.dtype) for x in (dk_tokens, dv_tokens))
        return _to_heads(dq_tiles, d_out.shape), dk, dv, None, None


def _to_tokens(x: Tensor) -> Tensor:
    """[B, H, T, D] → [B · T, H, D]. This is how the projections store it, so it is usually a view."""
    return x.transpose(1, 2).contiguous().flatten(0, 1)


def _to_tiles(x: Tensor, tile_size: int) -> Tensor:
    """[B, H, T, D] → [B · tiles, tile_size, H, D], padded with zeros."""
    x = x.transpose(1, 2)
    if padding := -x.shape[1] % tile_size:
        x = F.pad(x, (0, 0, 0, 0, 0, padding))
    return x.contiguous().view(-1, tile_size, *x.shape[2:])


def _to_heads(x: Tensor, shape: torch.Size) -> Tensor:
    """Tokens or tiles → [B, H, T, D]."""
    batch, heads, length, head_size = shape
    return x.view(batch, -1, heads, head_size)[:, :length].transpose(1, 2)


def _gather_tiles(x: Tensor, tiles: Tensor) -> Tensor:
    """Tiles → [n, H, tile_size, D]."""
    return x.index_select(0, tiles).transpose(1, 2)


def _gather_keys(x: Tensor, keys: Tensor, width: int) -> Tensor:
    """Tokens → [n, Hkv, width, D]."""
    return x.index_select(0, keys).unflatten(0, (-1, width)).transpose(1, 2)
