"""Decoding: so few queries that one SDPA call over all keys beats any tiling."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_dlm_kernels.spans import Spans, additive_mask, visible_keys

MAX_STEP_QUERIES = 64
MAX_PREFILL_QUERIES = 512
MAX_PREFILL_MASK_ELEMENTS = 2**22


def fits_single_call(q: Tensor, k: Tensor) -> bool:
    """True for a decoding step, and for a prefill chunk whose mask is small."""
    batch, heads, queries, _ = q.shape
    if queries <= MAX_STEP_QUERIES:
        return True
    mask_elements = batch * (heads // k.shape[1]) * queries * k.shape[2]
    return queries <= MAX_PREFILL_QUERIES and mask_elements <= MAX_PREFILL_MASK_ELEMENTS


def single_call_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
    """The heads of a group become extra queries of their key head, so the cache is read once, in place."""
    batch, heads, _, head_size = q.shape
    kv_heads = k.shape[1]
    mask, sees_nothing = spans.cached(_folded_mask, heads // kv_heads, q.dtype)
    folded = q.reshape(batch, kv_heads, -1, head_size)
    out = F.scaled_dot_product_attention(folded, k, v, mask, scale=scale).reshape(q.shape)
    # What SDPA makes of a row of −∞ depends on the device and the kernel.
    return out if sees_nothing is None else out.masked_fill_(sees_nothing, 0.0)


def _folded_mask(spans: Spans, group_size: int, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """The mask [B, 1, group_size · Tq, Tk] and the empty queries [B, 1, Tq, 1], each None if needless."""
    visible = visible_keys(spans.ranges, spans.key_length).unsqueeze(1)
    may_read_values = visible.is_cpu  # Elsewhere that would wait for the device.
    if may_read_values and visible.all():
        return None, None
    mask = additive_mask(visible, dtype).repeat(1, 1, group_size, 1)
    sees_nothing = ~visible.any(-1, keepdim=True)
    return mask, None if may_read_values and not sees_nothing.any() else sees_nothing
