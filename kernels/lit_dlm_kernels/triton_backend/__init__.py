"""Span attention in Triton. Triton itself is imported on first use, so the package works without it."""

from types import ModuleType

import torch
from torch import Tensor

from lit_dlm_kernels.spans import Spans
from lit_dlm_kernels.tensors import needs_gradient

MAX_HEAD_SIZE = 128
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def triton_supports(q: Tensor) -> bool:
    return q.dtype in DTYPES and q.shape[-1] <= MAX_HEAD_SIZE


def triton_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
    """Flash attention over the tiles that the spans touch, with the keys split among programs when decoding."""
    launch = load_launcher(q)
    attend = launch.TritonAttention.apply if needs_gradient(q, k, v) else launch.infer
    return attend(q, k, v, spans, scale)


def load_launcher(q: Tensor) -> ModuleType:
    """The module `launch`, or an error that says why it cannot take these queries."""
    if not triton_supports(q):
        raise ValueError(
            f"The Triton backend takes bf16, fp16 or fp32 heads of size up to {MAX_HEAD_SIZE}, "
            f"not {q.dtype} heads of size {q.shape[-1]}. Use backend='torch'."
        )
    try:
        from lit_dlm_kernels.triton_backend import launch
    except ImportError as error:
        raise ImportError(
            f"The Triton backend needs the triton package ({error}). Install it, or use backend='torch'."
        ) from error
    if not (q.is_cuda or launch.INTERPRETED):
        raise ValueError(f"The Triton backend needs CUDA tensors, not {q.device}. Use backend='torch'.")
    if launch.INTERPRETED and q.dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter cannot multiply bf16 matrices. Use fp16 or fp32.")
    return launch
