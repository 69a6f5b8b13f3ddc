"""x Wᵀ + b in fp32, from weights in fp32, bf16 or int8 that are read in place."""

import ctypes
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from lit_dlm_kernels.cpu.library import check, kernels

_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.int8: 2}


class Matrix(ctypes.Structure):
    """A contiguous `weight` [out, in], with an optional fp32 `bias` and `scales` [out]. It keeps them alive."""

    _fields_ = (
        *((name, c_void_p) for name in ("_weights", "_scales", "_bias")),
        *((name, c_int64) for name in ("_format", "outputs", "inputs")),
    )

    def __init__(self, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None) -> None:
        address = weight.data_ptr()
        if not (weight.is_cpu and weight.dtype in _FORMATS and weight.ndim == 2 and weight.is_contiguous() and address):
            raise ValueError("A weight must be a contiguous matrix on the CPU, in fp32, bf16 or int8, and not empty.")
        outputs, inputs = weight.shape
        extras = address_of(scales, torch.float32, outputs), address_of(bias, torch.float32, outputs)
        super().__init__(address, *extras, _FORMATS[weight.dtype], outputs, inputs)
        self.weight, self.bias, self.scales = weight, bias, scales


def matmul(x: Tensor, matrix: Matrix) -> Tensor:
    """[..., in] → [..., out], without gradients."""
    *leading, inputs = x.shape
    if not (x.is_cpu and x.dtype == torch.float32 and inputs == matrix.inputs):
        raise ValueError(f"x must be in fp32 on the CPU, and {matrix.inputs} wide.")
    x, y = x.contiguous(), x.new_empty((*leading, matrix.outputs))
    rows, threads = x.numel() // inputs, torch.get_num_threads()
    check(kernels().linear(ctypes.addressof(matrix), x.data_ptr(), y.data_ptr(), rows, threads))
    return y


def address_of(tensor: Tensor | None, dtype: torch.dtype, count: int) -> int:
    """Of a tensor that C will read as `count` values of `dtype`, or 0 for None."""
    if tensor is None:
        return 0
    if not (tensor.dtype == dtype and tensor.numel() == count and tensor.is_cpu and tensor.is_contiguous()):
        found = f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        raise ValueError(f"A CPU kernel needs {count} contiguous values of {dtype}, not {found}.")
    return tensor.data_ptr()
