"""Faster fp32 matrix products on the CPU. Without oneDNN and a C compiler, this is `nn.Linear`."""

import functools
import logging
import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lit_dlm_kernels.few_rows import build_failure, few_rows_product, few_rows_supports

log = logging.getLogger(__name__)

SMALLEST_STREAMED = 2**16  # weights. Smaller ones are quickest through `F.linear`
# With more rows oneDNN is faster: sooner on weights that were packed for it than on those it has to pack in the call.
FEW_ROWS, FEW_ROWS_UNPACKED = 32, 64
SMALLEST_PRODUCT = 2**23  # multiplications. Below this, a call into oneDNN costs more than it saves


def has_one_dnn() -> bool:
    return (
        torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )


@functools.cache
def is_intel() -> bool:
    listing = Path("/proc/cpuinfo")
    return "GenuineIntel" in (listing.read_text() if listing.is_file() else platform.processor())


def has_few_rows(x: Tensor, weight: Tensor, most: int = FEW_ROWS) -> bool:
    """Whether `few_rows_product` is the way to multiply these."""
    is_worth_it = x.shape[0] <= most and weight.numel() >= SMALLEST_STREAMED
    return is_worth_it and few_rows_supports(x, weight) and _has_kernel()


@functools.cache
def _has_kernel() -> bool:
    if cause := build_failure():
        log.info(f"Passes of a few tokens will be slower, as their CPU kernel could not be built: {cause}")
    return cause is None


class Linear(nn.Linear):
    """torch gives fp32 products to MKL, which leaves AVX-512 unused on AMD's processors. On Intel's it beats oneDNN."""

    def forward(self, x: Tensor) -> Tensor:
        plain_fp32 = x.is_cpu and x.dtype == self.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if torch.compiler.is_compiling() or not plain_fp32 or x.ndim < 2:
            return super().forward(x)
        rows = x.flatten(0, -2)
        if not torch.is_grad_enabled() and self.bias is None and has_few_rows(rows, self.weight, FEW_ROWS_UNPACKED):
            return few_rows_product(rows, self.weight).view(*x.shape[:-1], self.out_features)
        if x.numel() * self.out_features < SMALLEST_PRODUCT or is_intel() or not has_one_dnn():
            return super().forward(x)
        return _Product.apply(rows, self.weight, self.bias).unflatten(0, x.shape[:-1])


def speed_up_linear_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            product(grad, weight.T) if for_x else None,
            _weight_gradient(grad, x.contiguous()) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """gradᵀ x. oneDNN copies a transposed left operand, so the narrower of the two goes there."""
    return product(grad.T, x.T) if grad.shape[1] <= x.shape[1] else product(x.T, grad.T).T


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
