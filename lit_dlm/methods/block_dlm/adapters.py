"""Adapters that only the masks pass through, so that the clean stream stays the frozen model."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.scaling.sequences import OwnRows
from lit_dlm.backbone.transfer import upload
from lit_dlm_kernels import Backend, Spans


class DraftAdapters(nn.Module):
    """The masks' input, and for each layer a low-rank change of its output projection: W (I + B A).

    In this form it needs only attention's result, so every decoder runs it, on the weights as they are.
    """

    def __init__(self, backbone: Backbone, rank: int, mask_token_id: int | None) -> None:
        super().__init__()
        config, table = (
            backbone.transformer.config,
            backbone.token_embeddings.detach().float() * backbone.embedding_scale,
        )
        heads, depth = config.num_attention_heads, config.num_hidden_layers
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        self.mask = nn.Parameter(table.mean(0) if mask_token_id is None else table[mask_token_id].clone())
        self.down = nn.ParameterList(torch.randn(rank, width) * width**-0.5 for _ in range(depth))
        self.up = nn.ParameterList(torch.zeros(width, rank) for _ in range(depth))

    def at(self, is_mask: Tensor, layout: Layout) -> Layout:
        """`layout`, with the adapters on for these [N] of its tokens."""
        return AdaptedLayout(layout.positions, layout.ranges, layout.second_positions, layout, is_mask, self)


@dataclass
class AdaptedLayout(Layout):
    inner: Layout
    is_mask: Tensor  # [N]
    adapters: DraftAdapters
    own: tuple[Tensor, Tensor] | None = None  # one layer's A and B

    def to(self, device: torch.device, backend: Backend) -> Self:
        inner = self.inner.to(device, backend)
        return replace(self, positions=inner.positions, inner=inner, is_mask=upload(self.is_mask, device))

    def split(self, own: OwnRows) -> Self:
        return replace(self, inner=self.inner.split(own), is_mask=own.padded(self.is_mask))

    def of_layer(self, index: int) -> Self:
        return replace(self, own=(self.adapters.down[index], self.adapters.up[index]))

    def spans(self, window: int | None) -> Spans:
        return self.inner.spans(window)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, layer: int, scale: float | None, window: int | None) -> Tensor:
        out = self.inner.attend(q, k, v, layer=layer, scale=scale, window=window)
        down, up = self.own or (self.adapters.down[layer], self.adapters.up[layer])
        change = F.linear(F.linear(out.flatten(1).to(down.dtype), down), up).to(out.dtype).view(out.shape)
        return torch.where(self.is_mask[:, None, None], out + change, out)
