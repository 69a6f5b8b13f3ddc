"""Masked attention with forward and backward as separate calls.

SDPA hides the log-sum-exp that links the two, so going through it would mean either keeping every
gathered key for the backward pass or running the forward pass twice.

Shapes: q, out and their gradients [n, H, T, D]; k and v [n, Hkv, W, D]; mask [n, 1, T, W] or None;
log_sum_exp [n, H, T], which is 0 for a query that sees nothing.
"""

import torch
from torch import Tensor


def fused_cpu_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """The kernel behind SDPA on the CPU."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask, scale=scale)


def fused_cpu_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sum_exp: Tensor,
    mask: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        d_out, q, k, v, out, log_sum_exp, dropout_p=0.0, is_causal=False, attn_mask=mask, scale=scale
    )


def portable_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """S = scale · QKᵀ + mask, P = exp(S − logsumexp S), out = PV."""
    dtype = q.dtype
    q, k, v = _split_groups(k.shape[1], q, k, v)
    scores = _scores(q, k, mask, scale)
    log_sum_exp = scores.logsumexp(-1, keepdim=True).nan_to_num(nan=torch.nan, neginf=0.0)
    out = (scores - log_sum_exp).exp() @ v
    return out.flatten(1, 2).to(dtype), log_sum_exp.flatten(1, 2).squeeze(-1)


def portable_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sum_exp: Tensor,
    mask: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """dS = P ∘ (dO Vᵀ − rowsum(dO ∘ O)), dQ = scale · dS K, dK = scale · dSᵀ Q, dV = Pᵀ dO."""
    dtype = q.dtype
    d_out, q, k, v, out, log_sum_exp = _split_groups(k.shape[1], d_out, q, k, v, out, log_sum_exp[..., None])
    weights = (_scores(q, k, mask, scale) - log_sum_exp).exp()
    d_scores = scale * weights * (d_out @ v.mT - (d_out * out).sum(-1, keepdim=True))
    return (d_scores @ k).flatten(1, 2).to(dtype), (d_scores.mT @ q).sum(2), (weights.mT @ d_out).sum(2)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = scale * q @ k.mT
    return scores if mask is None else scores + mask.unsqueeze(1)


def _split_groups(kv_heads: int, *tensors: Tensor) -> list[Tensor]:
    """[n, heads, ...] → [n, Hkv, heads / Hkv, ...] in fp32 or better, so that keys broadcast over a group."""
    return [x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(1, (kv_heads, -1)) for x in tensors]
