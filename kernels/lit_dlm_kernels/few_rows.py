"""A matrix product for the few tokens of a decoding pass on the CPU. `few_rows.c` is compiled at first use."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC")


def few_rows_product(x: Tensor, weight: Tensor) -> Tensor:
    """x [N, in] and weight [out, in] → x Wᵀ, without gradients."""
    kernel = _build()
    if isinstance(kernel, str):
        raise RuntimeError(f"The kernel could not be built: {kernel}")
    if not few_rows_supports(x, weight):
        raise ValueError("This takes fp32 matrices on the CPU, a multiple of 16 wide, and a contiguous weight.")
    (rows, inputs), outputs = x.shape, weight.shape[0]
    x, y = x.contiguous(), x.new_empty(rows, outputs)
    if rows and outputs:
        kernel(x.data_ptr(), weight.data_ptr(), y.data_ptr(), rows, inputs, outputs, torch.get_num_threads())
    return y


def few_rows_supports(x: Tensor, weight: Tensor) -> bool:
    return (
        x.is_cpu
        and weight.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.ndim == weight.ndim == 2
        and x.shape[1] == weight.shape[1]
        and x.shape[1] % 16 == 0
        and weight.is_contiguous()
    )


def build_failure() -> str | None:
    """Why there is no kernel here, such as no C compiler, or a torch without OpenMP."""
    kernel = _build()
    return kernel if isinstance(kernel, str) else None


@functools.cache
def _build() -> Callable[..., None] | str:
    """The kernel, or why there is none. It is not kept on disk: another machine may share that, and not this CPU."""
    compiler, source = shlex.split(os.environ.get("CC") or "cc"), Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        library = str(Path(folder, "few_rows.so"))
        try:
            subprocess.run([*compiler, *FLAGS, str(source), "-o", library], check=True, capture_output=True, text=True)
            kernel = ctypes.CDLL(library).few_rows
        except subprocess.CalledProcessError as error:
            return f"{compiler[0]} failed: {' '.join(error.stderr.split())[:200]}"
        except OSError as error:
            return str(error)
    kernel.argtypes, kernel.restype = [*[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 3, ctypes.c_int], None
    return kernel
