"""Span attention as a transformers attention function."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from lit_dlm.backbone.layout import Layout
from lit_dlm.errors import require

_NAME = "lit_dlm_spans"


def use_span_attention(transformer: PreTrainedModel) -> None:
    """From now on the model's forward needs `span_layout`, and has a batch of one."""
    AttentionInterface.register(_NAME, _attend)
    transformer.set_attn_implementation(_NAME)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    span_layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    require(not dropout, "Span attention has no dropout: set it to 0 in model.config_overrides.")
    # Under autocast the rotary embedding leaves q and k in fp32.
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    layer: int = module.layer_idx  # type: ignore[assignment]
    return span_layout.attend(q, k, v, layer=layer, scale=scaling, window=sliding_window)[None], None
