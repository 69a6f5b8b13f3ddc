"""Span attention in PyTorch, for any device."""

import torch
from torch import Tensor

from lit_dlm_kernels.spans import Spans
from lit_dlm_kernels.torch_backend.single_call import fits_single_call, single_call_attention
from lit_dlm_kernels.torch_backend.tiled import TiledAttention


def torch_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
    """One masked SDPA call for decoding; batched tiles for training and for long inputs."""
    needs_gradient = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if not needs_gradient and fits_single_call(q, k):
        return single_call_attention(q, k, v, spans, scale)
    return TiledAttention.apply(q, k, v, spans, scale)
