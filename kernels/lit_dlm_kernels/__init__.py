"""Span attention, where every query sees the union of two half-open ranges of keys, and losses on logits."""

from lit_dlm_kernels import vocabulary
from lit_dlm_kernels.attention import span_attention
from lit_dlm_kernels.backends import Backend
from lit_dlm_kernels.spans import Spans

__all__ = ["Backend", "Spans", "span_attention", "vocabulary"]
