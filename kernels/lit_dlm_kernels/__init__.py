"""Span attention: every query sees the union of two half-open ranges of keys."""

from lit_dlm_kernels.attention import span_attention
from lit_dlm_kernels.backends import Backend
from lit_dlm_kernels.spans import Spans

__all__ = ["Backend", "Spans", "span_attention"]
