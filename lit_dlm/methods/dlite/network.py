"""The draft network: from the target's features and an anchor to K hidden states, all at once."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_dlm.backbone.linear import Linear
from lit_dlm.methods.dlite.heads import HeadModule
from lit_dlm.methods.dlite.layer_config import LayerConfig
from lit_dlm.methods.dlite.layers import Attend, DraftLayer, Rope, Sizes, attend_within_round

Composition = Literal["sequence", "feature", "none"]
TargetLayers = Literal["even", "dlite", "dflash"] | list[int]
History = int | Literal["all"]
#: The parts of a network that only a window of history needs.
HISTORY_PARTS = ("from_history", "history_norm")


class Taps(NamedTuple):
    """The target's layers that are read, and where the slots' and the history's lie among them."""

    layers: list[int]
    slots: list[int]
    history: list[int]

    @classmethod
    def spread(cls, depth: int, count: int, *, with_history: bool) -> "Taps":
        """`count` evenly spaced layers from the first to the last."""
        slots = [depth - 1 - round((depth - 1) * index / max(1, count - 1)) for index in range(count)][::-1]
        return cls.of(depth, slots, with_history=with_history)

    @classmethod
    def of(cls, depth: int, slots: list[int], *, with_history: bool) -> "Taps":
        """Beside slots, history is of the first, middle and last layer."""
        return cls._among(depth, slots, [0, depth // 2, depth - 1] if with_history else [])

    @classmethod
    def for_history(cls, depth: int, history: list[int]) -> "Taps":
        return cls._among(depth, [], history)

    @classmethod
    def _among(cls, depth: int, slots: list[int], history: list[int]) -> "Taps":
        layers = sorted({*slots, *history, depth - 1})
        return cls(layers, [layers.index(layer) for layer in slots], [layers.index(layer) for layer in history])


class DraftNetwork(nn.Module):
    """The anchor is at position a. Its slots come from a − 1, and its history, if any, from a − window onwards."""

    mask_embedding: Tensor | None  # [H] frozen, in place of the placeholders

    def __init__(
        self,
        *,
        target_width: int,
        sizes: Sizes,
        depth: int,
        draft_length: int,
        taps: Taps,
        composition: Composition,
        window: int,
        head: HeadModule,
        rope: Rope,
        layer_config: LayerConfig,
        normalises: bool,
        has_mask: bool,
        anchor_position: int,
        anchor_predicts: bool,
    ) -> None:
        super().__init__()
        width, count = sizes.width, len(taps.slots)
        self.taps, self.composition, self.window, self.sizes = taps, composition, window, sizes
        self.rope, self.layer_config, self.normalises = rope, layer_config, normalises
        self.draft_length, self.anchor_position = draft_length, anchor_position
        self.query_count = draft_length + (not anchor_predicts)
        #: What the target multiplies its embeddings by.
        self.embedding_scale = 1.0
        self.slot_count = {"sequence": count, "feature": 1, "none": 0}[composition]
        self.from_token = nn.Identity() if width == target_width else Linear(target_width, width, bias=False)
        self.from_layers = None
        if composition == "feature" or (composition == "sequence" and width != target_width):
            self.from_layers = nn.Parameter(torch.randn(count, target_width, width) / math.sqrt(target_width))
        if self.slot_count:
            self.depth_embedding = nn.Parameter(0.02 * torch.randn(self.slot_count, width))
            self.slot_norm = nn.RMSNorm(width, eps=sizes.eps)
        if window:
            self.add_history(target_width)
        self.register_buffer("mask_embedding", torch.zeros(target_width) if has_mask else None)
        if not has_mask:
            self.placeholders = nn.Parameter(0.5 * torch.randn(self.query_count - 1, width))
        self.layers = nn.ModuleList(DraftLayer(sizes) for _ in range(depth))
        self.norm = nn.RMSNorm(width, eps=sizes.eps)
        self.head = head

    def add_history(self, target_width: int) -> None:
        self.from_history = Linear(len(self.taps.history) * target_width, self.sizes.width, bias=False)
        self.history_norm = nn.RMSNorm(self.sizes.width, eps=self.sizes.eps)

    def history_weights(self) -> list[nn.Parameter]:
        """With these the window may have any size. Without, it has to be 0."""
        return [weight for name, weight in self.named_parameters() if name.startswith(HISTORY_PARTS)]

    def forward(
        self, features: Tensor, anchor: Tensor, positions: Tensor | None = None, attends: Sequence[Attend] | None = None
    ) -> Tensor:
        """features [A, layers, H] and the anchor's embedding [A, H] → [A, K, width].

        With history, `positions` [A] are the anchors' and `attends` has each layer's attention. Without, every
        round has the same positions.
        """
        slots = self._slots(pick_layers(features, self.taps.slots).float())
        first = self._query(anchor if self.embedding_scale == 1 else anchor / self.embedding_scale)[:, None]
        masks = self.placeholders if self.mask_embedding is None else self._query(self.mask_embedding[None])
        x = torch.cat([first, masks.expand(len(first), self.query_count - 1, -1)], dim=1)
        offsets = torch.arange(-self.slot_count, x.shape[1], device=x.device).clamp(min=-self.anchor_position)
        rotate = self.rope(offsets + (self.anchor_position if positions is None else positions.to(x.device)[:, None]))
        for layer, attend in zip(self.layers, attends or [attend_within_round] * len(self.layers), strict=True):
            x = layer(x, slots, rotate, attend)
        return self.norm(x[:, -self.draft_length :])

    def history(self, features: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values [N, kv_heads, D] for the features [N, history's layers, H] at `positions`."""
        taps = self._scaled(features.float())
        states = self.history_norm(self.from_history(taps.flatten(1)).float())
        rotate = self.rope(positions.to(states.device))
        return [layer.history(states, rotate) for layer in self.layers]  # type: ignore[operator]

    def visible_history(self, positions: Tensor, window: int) -> tuple[Tensor, Tensor]:
        """The half-open range of positions that each anchor sees. Slots stand in for a − 1."""
        return (positions - window).clamp(min=0), positions - min(1, self.slot_count)

    def reach(self, layer: int) -> tuple[int | None, bool]:
        """The layer's own window, if it has one, and whether it is causal within a round."""
        config = self.layer_config
        return config.sliding_window if layer in config.sliding_layers else None, layer in config.causal_layers

    def _query(self, embeddings: Tensor) -> Tensor:
        return self.from_token(self._scaled(embeddings.float())).float()

    def _scaled(self, x: Tensor) -> Tensor:
        """A model's layers differ in scale by orders of magnitude."""
        return F.rms_norm(x, x.shape[-1:], eps=1e-6) if self.normalises else x

    def _slots(self, features: Tensor) -> Tensor:
        if not self.slot_count:
            return features.new_empty(len(features), 0, self.sizes.width)
        if self.from_layers is not None:
            features = torch.einsum("ach,chw->acw", self._scaled(features), self.from_layers).float()
        if self.composition == "feature":
            features = features.sum(1, keepdim=True)  # the same as projecting their concatenation
        return self.slot_norm(features + self.depth_embedding)


def pick_layers(features: Tensor, layers: list[int]) -> Tensor:
    """`features[:, layers]`, which would copy the list to the device and wait for it."""
    return torch.cat([features[:, :0], *(features[:, layer, None] for layer in layers)], dim=1)
