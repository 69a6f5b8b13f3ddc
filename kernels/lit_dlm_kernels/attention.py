"""The entry point: check the arguments and choose a backend."""

from typing import get_args

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from lit_dlm_kernels.backends import Backend, uses_triton
from lit_dlm_kernels.ops import traceable_attention
from lit_dlm_kernels.reference import reference_attention
from lit_dlm_kernels.spans import Spans
from lit_dlm_kernels.tensors import scale_or_default
from lit_dlm_kernels.torch_backend import torch_attention
from lit_dlm_kernels.triton_backend import triton_attention

_BACKENDS = get_args(Backend)


def span_attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float | None = None, backend: Backend = "auto"
) -> Tensor:
    """out_i = Σ_j softmax_j(scale · q_i·k_j) v_j, over the keys j in the two ranges of query i.

    A query that sees no key gives zeros and zero gradients. Keys and values outside a query's
    ranges have no effect on it, as long as they and their products with it are finite.

    Args:
        q: [B, H, Tq, D], with any strides.
        k: [B, Hkv, Tk, D], with any strides. Query head h reads head h // (H / Hkv).
        v: Like `k`.
        spans: The ranges of the B × Tq queries.
        scale: 1 / √D by default.
        backend: "auto" is Triton on CUDA, once it has passed a check there, and "torch" elsewhere.

    Returns:
        [B, H, Tq, D] in the dtype of the inputs, also under autocast. It need not be contiguous.
    """
    device_type = q.device.type
    if torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            return span_attention(q, k, v, spans, scale, backend)

    _check_arguments(q, k, v, spans, backend)
    # With no queries or no keys there is nothing to tile, and the dense mask is empty.
    if backend == "reference" or q.numel() == 0 or k.numel() == 0:
        return reference_attention(q, k, v, spans, scale_or_default(q, scale))
    # Eager calls go around the operators, whose dispatch would add to every layer of every decoding step.
    # Selective checkpointing, a dispatch mode, can keep only an operator's result.
    if torch.compiler.is_compiling() or _get_current_dispatch_mode() is not None:
        return traceable_attention(q, k, v, spans, scale, backend)
    attend = triton_attention if uses_triton(q, backend) else torch_attention
    return attend(q, k, v, spans, scale_or_default(q, scale))


def _check_arguments(q: Tensor, k: Tensor, v: Tensor, spans: Spans, backend: str) -> None:
    if backend not in _BACKENDS:
        raise ValueError(f"Unknown attention backend {backend!r}. Choose from {', '.join(_BACKENDS)}.")
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape:
        raise ValueError(
            "q must be [B, H, Tq, D] and k and v both [B, Hkv, Tk, D], "
            f"but they are {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )
    batch, heads, queries, head_size = q.shape
    kv_batch, kv_heads, keys, kv_head_size = k.shape
    if (batch, head_size) != (kv_batch, kv_head_size):
        raise ValueError(f"q {list(q.shape)} and k {list(k.shape)} differ in batch size or head size.")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"The {heads} query heads are not a multiple of the {kv_heads} key heads.")
    if spans.ranges.shape != (batch, queries, 4) or spans.key_length != keys:
        raise ValueError(
            f"The spans describe (rows, queries, keys) = {(*spans.ranges.shape[:2], spans.key_length)}, "
            f"but the tensors have {(batch, queries, keys)}."
        )
    if not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        raise ValueError(f"q, k and v must share one floating-point dtype, but are {q.dtype}, {k.dtype} and {v.dtype}.")
    if not q.device == k.device == v.device == spans.ranges.device:
        raise ValueError(
            "q, k, v and the spans must be on one device, "
            f"but are on {q.device}, {k.device}, {v.device} and {spans.ranges.device}."
        )
