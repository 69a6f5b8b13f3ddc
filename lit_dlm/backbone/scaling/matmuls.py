"""The matmuls of a head, with their dtypes spelt out where autocast would choose them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_dlm.backbone import linear as cpu_linear


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """What this thread's autocast computes in, if it is on."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def autocast_as_now(device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    dtype = autocast_dtype(device)
    return partial(torch.autocast, device.type, dtype, enabled=dtype is not None)


def compute_dtype(weight: Tensor) -> torch.dtype:
    return autocast_dtype(weight.device) or weight.dtype


def linear(x: Tensor, weight: Tensor, *, in_fp32: bool = False) -> Tensor:
    """x weightᵀ, for operands of one dtype. With `in_fp32` the sums are not rounded to it. It has no backward pass."""
    with torch.autocast(x.device.type, enabled=False):
        if in_fp32 and x.dtype.itemsize < 4:
            if _has_mixed_matmul(x):
                return torch.mm(x, weight.T, out_dtype=torch.float32)
            x, weight = x.float(), weight.float()  # the same numbers
        return cpu_linear.product(x, weight) if cpu_linear.suits_one_dnn(x, len(weight)) else x @ weight.T


def add_weight_gradient(total: Tensor | None, d_out: Tensor, x: Tensor) -> Tensor:
    """total + d_outᵀ x, in fp32 or better, and in place."""
    with torch.autocast(x.device.type, enabled=False):
        if x.dtype.itemsize < 4 and _has_mixed_matmul(x):
            if total is None:
                return torch.mm(d_out.T, x, out_dtype=torch.float32)
            return torch.addmm(total, d_out.T, x, out_dtype=torch.float32, out=total)
        is_quicker = cpu_linear.suits_one_dnn(x, d_out.shape[1])
        part = cpu_linear.weight_gradient(d_out.contiguous(), x.contiguous()) if is_quicker else d_out.T @ x
        return part.to(torch.promote_types(x.dtype, torch.float32)) if total is None else total.add_(part)


def linear_in_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """x weightᵀ with x rounded to the weight's dtype, and the sums left in fp32."""
    return _LinearInFp32.apply(x.to(weight.dtype), weight)


class _LinearInFp32(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear(x, weight, in_fp32=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (for_x, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        d_out = d_out.to(x.dtype)
        return linear(d_out, weight.T) if for_x else None, add_weight_gradient(None, d_out, x) if for_weight else None


def _has_mixed_matmul(x: Tensor) -> bool:
    return x.device.type not in ("cpu", "mps") and x.numel() > 0
