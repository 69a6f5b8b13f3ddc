"""What all backends agree on about their tensors."""

import torch
from torch import Tensor


def needs_gradient(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)


def scale_or_default(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def empty_by_token(like: Tensor) -> Tensor:
    """[B, H, T, D] stored as [B, T, H, D], which the projections then read without a copy."""
    batch, heads, length, head_size = like.shape
    return like.new_empty(batch, length, heads, head_size).transpose(1, 2)


def by_token(x: Tensor) -> Tensor:
    """x with the strides of `empty_by_token`, copied only if it has others."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)
