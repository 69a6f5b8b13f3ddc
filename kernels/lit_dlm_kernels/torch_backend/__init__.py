"""Span attention in PyTorch, for any device."""

from torch import Tensor

from lit_dlm_kernels.spans import Spans
from lit_dlm_kernels.tensors import needs_gradient
from lit_dlm_kernels.torch_backend.single_call import fits_single_call, single_call_attention
from lit_dlm_kernels.torch_backend.tiled import TiledAttention


def torch_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
    """One masked SDPA call for decoding; batched tiles for training and for long inputs."""
    if not needs_gradient(q, k, v) and fits_single_call(q, k):
        return single_call_attention(q, k, v, spans, scale)
    return TiledAttention.apply(q, k, v, spans, scale)
