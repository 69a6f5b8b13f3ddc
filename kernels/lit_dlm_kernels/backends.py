"""The names of the backends, and what "auto" stands for."""

from typing import Literal

from torch import Tensor

from lit_dlm_kernels.self_check import triton_passes_check
from lit_dlm_kernels.triton_backend import triton_supports

Backend = Literal["auto", "triton", "torch", "reference"]


def may_use_triton(q: Tensor, backend: str) -> bool:
    """As much as can be told without running a kernel, and so while tracing."""
    return backend == "triton" or (backend == "auto" and q.is_cuda and triton_supports(q))


def uses_triton(q: Tensor, backend: str) -> bool:
    return may_use_triton(q, backend) and (backend == "triton" or triton_passes_check(q.device, q.dtype, q.shape[-1]))
