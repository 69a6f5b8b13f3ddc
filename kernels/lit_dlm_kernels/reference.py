"""The definition of span attention, with a dense mask. Every other backend is held to it."""

import torch
from torch import Tensor

from lit_dlm_kernels.spans import Spans, visible_keys


def reference_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
    """out_i = Σ_j softmax_j(scale · q_i·k_j) v_j over the keys j that i sees, in fp32 or better."""
    precise = torch.promote_types(q.dtype, torch.float32)
    group_size = q.shape[1] // k.shape[1]
    k, v = (x.to(precise).repeat_interleave(group_size, dim=1) for x in (k, v))
    hidden = ~visible_keys(spans.ranges, spans.key_length).unsqueeze(1)
    scores = (scale * q.to(precise) @ k.mT).masked_fill(hidden, -torch.inf)
    # The softmax of a row of −∞ is NaN, and so is its gradient.
    scores = scores.masked_fill(hidden.all(-1, keepdim=True), 0.0)
    return (scores.softmax(-1).masked_fill(hidden, 0.0) @ v).to(q.dtype)
