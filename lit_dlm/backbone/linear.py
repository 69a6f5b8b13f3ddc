"""Faster fp32 matmuls on the CPU. Without oneDNN and a C compiler, this is `nn.Linear`."""

import functools
import logging
import platform
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_dlm.backbone.compact import widen
from lit_dlm_kernels import cpu

log = logging.getLogger(__name__)

SMALLEST_STREAMED = 2**16  # weights. Smaller ones are quickest through `F.linear`
FEW_ROWS = 64  # in training, more go the same way with gradients and without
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


@functools.cache
def has_kernels() -> bool:
    if cause := cpu.build_failure():
        log.info(f"Decoding on the CPU will be slower, as its kernels could not be built: {cause}")
    return cause is None


class Linear(nn.Linear):
    """`nn.Linear`, faster in fp32 on the CPU: it decodes through our kernel, and trains through the faster library.

    torch gives fp32 matmuls to MKL, which leaves AVX-512 unused on AMD's processors. On Intel's it beats oneDNN.
    """

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        plain_fp32 = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if torch.compiler.is_compiling() or not plain_fp32 or x.ndim < 2:
            return F.linear(x, weight, bias)
        is_decoding = torch.is_inference_mode_enabled()
        if not torch.is_grad_enabled() and bias is None and _suits_kernel(x, weight, is_decoding):
            return cpu.matmul(x, cpu.Matrix(weight))
        if is_decoding or not suits_one_dnn(x, self.out_features):
            return F.linear(x, weight, bias)
        # An autograd function notes its inputs' dtypes before it uses them.
        return _Product.apply(x.flatten(0, -2), widen(weight), bias).unflatten(0, x.shape[:-1])


def suits_one_dnn(x: Tensor, outputs: int) -> bool:
    is_large = x.numel() * outputs >= SMALLEST_PRODUCT
    return x.is_cpu and x.dtype == torch.float32 and is_large and not is_intel() and has_one_dnn()


def _suits_kernel(x: Tensor, weight: Tensor, is_decoding: bool) -> bool:
    if weight.numel() < SMALLEST_STREAMED:
        return False
    inputs = x.shape[-1]
    is_readable = weight.is_cpu and weight.is_contiguous() and weight.shape[1] == inputs
    return (is_decoding or x.numel() <= FEW_ROWS * inputs) and is_readable and has_kernels()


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
            weight_gradient(grad, x.contiguous()) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """gradᵀ x. oneDNN copies a transposed left operand, so the narrower of the two goes there."""
    return product(grad.T, x.T) if grad.shape[1] <= x.shape[1] else product(x.T, grad.T).T


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
