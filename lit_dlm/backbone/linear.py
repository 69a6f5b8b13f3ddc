"""Faster fp32 matrix products on the CPU, through oneDNN. Without oneDNN, all of this is `F.linear`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Below these, a call into oneDNN costs more than it saves.
SMALLEST_PACKED = 2**17  # weights
SMALLEST_PRODUCT = 2**23  # multiplications
TYPICAL_ROWS = 16


def has_one_dnn() -> bool:
    return (
        torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )


class PackedLinear:
    """For decoding, without gradients. `F.linear` rearranges W on every call of 2–32 rows; this does so once."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.packed = weight.numel() >= SMALLEST_PACKED and has_one_dnn()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS) if self.packed else weight
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if not self.packed:
            return F.linear(x, self.weight, self.bias)
        return _product(x, self.weight, self.bias) if x.numel() else x.new_empty(*x.shape[:-1], self.weight.shape[0])


class Linear(nn.Linear):
    """For training. torch gives fp32 products to MKL, which leaves AVX-512 unused on AMD's processors."""

    def forward(self, x: Tensor) -> Tensor:
        plain_fp32 = x.is_cpu and x.dtype == self.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if torch.compiler.is_compiling() or not plain_fp32 or x.numel() * self.out_features < SMALLEST_PRODUCT:
            return super().forward(x)
        if not has_one_dnn():
            return super().forward(x)
        return _Product.apply(x.flatten(0, -2), self.weight, self.bias).unflatten(0, x.shape[:-1])


def speed_up_linear_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            _product(grad, weight.T) if for_x else None,
            _weight_gradient(grad, x.contiguous()) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """gradᵀ x. oneDNN copies a transposed left operand, so the narrower of the two goes there."""
    return _product(grad.T, x.T) if grad.shape[1] <= x.shape[1] else _product(x.T, grad.T).T


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
