"""The draft network: from the target's features and an anchor to K hidden states, all at once."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_dlm.backbone.linear import Linear
from lit_dlm.methods.dlite.heads import HeadModule
from lit_dlm.methods.dlite.layers import Attend, DraftLayer, Rotation, Sizes, attend_within_round

Composition = Literal["sequence", "feature", "none"]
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
        """`count` evenly spaced layers from the first to the last, and the first, middle and last for history."""
        slots = [depth - 1 - round((depth - 1) * index / max(1, count - 1)) for index in range(count)][::-1]
        history = [0, depth // 2, depth - 1] if with_history else []
        layers = sorted({*slots, *history, depth - 1})
        return cls(layers, [layers.index(layer) for layer in slots], [layers.index(layer) for layer in history])


class DraftNetwork(nn.Module):
    """The anchor is at position a. Its slots come from a − 1, and its history, if any, from a − window onwards."""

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
    ) -> None:
        super().__init__()
        width, count = sizes.width, len(taps.slots)
        self.taps, self.composition, self.window, self.head_dim = taps, composition, window, sizes.head_dim
        self.slot_count = {"sequence": count, "feature": 1, "none": 0}[composition]
        self.from_token = nn.Identity() if width == target_width else Linear(target_width, width, bias=False)
        self.from_layers = None
        if composition == "feature" or (composition == "sequence" and width != target_width):
            self.from_layers = nn.Parameter(torch.randn(count, target_width, width) / math.sqrt(target_width))
        if self.slot_count:
            self.depth_embedding = nn.Parameter(0.02 * torch.randn(self.slot_count, width))
            self.slot_norm = nn.RMSNorm(width, eps=1e-6)
        if window:
            self.add_history(target_width, width)
        self.placeholders = nn.Parameter(0.5 * torch.randn(draft_length, width))
        self.layers = nn.ModuleList(DraftLayer(sizes) for _ in range(depth))
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.head = head

    def add_history(self, target_width: int, width: int) -> None:
        self.from_history = Linear(3 * target_width, width, bias=False)
        self.history_norm = nn.RMSNorm(width, eps=1e-6)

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
        slots = self._slots(_pick(features, self.taps.slots))
        first = self.from_token(_unit(anchor.float()))[:, None].float()
        x = torch.cat([first, self.placeholders.expand(len(first), -1, -1)], dim=1)
        offsets = torch.arange(-self.slot_count, x.shape[1], device=x.device).clamp(min=-1)
        rotate = Rotation.at(
            1 + offsets if positions is None else positions.to(x.device)[:, None] + offsets, self.head_dim
        )
        for layer, attend in zip(self.layers, attends or [attend_within_round] * len(self.layers), strict=True):
            x = layer(x, slots, rotate, attend)
        return self.norm(x[:, 1:])

    def history(self, features: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values [N, kv_heads, D] for features [N, layers, H] at these positions."""
        states = self.history_norm(self.from_history(_unit(_pick(features, self.taps.history)).flatten(1)).float())
        rotate = Rotation.at(positions.to(states.device), self.head_dim)
        return [layer.history(states, rotate) for layer in self.layers]  # type: ignore[operator]

    def visible_history(self, positions: Tensor, window: int) -> tuple[Tensor, Tensor]:
        """The half-open range of positions that each anchor sees. Slots stand in for a − 1."""
        return (positions - window).clamp(min=0), positions - min(1, self.slot_count)

    def _slots(self, features: Tensor) -> Tensor:
        if not self.slot_count:
            return features.new_empty(len(features), 0, self.placeholders.shape[1])
        if self.from_layers is not None:
            features = torch.einsum("ach,chw->acw", _unit(features), self.from_layers).float()
        if self.composition == "feature":
            features = features.sum(1, keepdim=True)  # the same as projecting their concatenation
        return self.slot_norm(features + self.depth_embedding)


def _pick(features: Tensor, layers: list[int]) -> Tensor:
    """`features[:, layers]`, which would copy the list to the device and wait for it."""
    return torch.cat([features[:, :0], *(features[:, layer, None] for layer in layers)], dim=1).float()


def _unit(x: Tensor) -> Tensor:
    """A model's layers differ in scale by orders of magnitude."""
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)
