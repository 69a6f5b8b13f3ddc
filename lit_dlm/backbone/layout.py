"""Who sees whom in one forward pass.

A pass is a flat list of N tokens. Each sees the union of two half-open ranges of keys. Layouts are built on
the host, where that costs no synchronisation, and the backbone moves them to its device.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from lit_dlm.backbone.scaling.sequences import OwnRows, SequenceGroup
from lit_dlm.backbone.transfer import upload
from lit_dlm_kernels import Backend, Spans, span_attention


@dataclass
class Layout:
    """A pass whose keys are its own tokens."""

    positions: Tensor  # [N]
    ranges: Tensor  # [N, 4] start, end, start, end. The first range begins at position 0 of a document
    second_positions: Tensor  # [N] the position at which the second range begins
    backend: Backend = field(default="auto", kw_only=True)
    #: Among which the tokens are split outside attention.
    group: SequenceGroup | None = field(default=None, kw_only=True)
    _spans: dict[int | None, Spans] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def one_range(cls, positions: Tensor, starts: Tensor, ends: Tensor) -> "Layout":
        unused = torch.zeros_like(positions)
        return Layout(positions, torch.stack([starts, ends, unused, unused], dim=-1), unused)

    @classmethod
    def causal(cls, positions: Tensor) -> "Layout":
        """Documents laid end to end, each token seeing its document up to itself."""
        index = torch.arange(len(positions))
        return cls.one_range(positions, index - positions, index + 1)

    @classmethod
    def branching(cls, positions: Tensor, trunks: Tensor, shared: Tensor) -> "Layout":
        """As `causal`, but a token's first `shared` positions are those of the document that starts at `trunks`."""
        index = torch.arange(len(positions))
        ranges = torch.stack([trunks, trunks + shared, index - positions + shared, index + 1], dim=-1)
        return Layout(positions, ranges, shared)

    @classmethod
    def bidirectional(cls, positions: Tensor, lengths: Tensor) -> "Layout":
        """Documents laid end to end, each token seeing all of its document. `lengths` is [D]."""
        starts = torch.arange(len(positions)) - positions
        return cls.one_range(positions, starts, starts + lengths.repeat_interleave(lengths))

    @classmethod
    def concatenate(cls, *layouts: "Layout") -> "Layout":
        """The queries of several layouts whose ranges already refer to the same keys."""
        return Layout(
            torch.cat([layout.positions for layout in layouts]),
            torch.cat([layout.ranges for layout in layouts]),
            torch.cat([layout.second_positions for layout in layouts]),
        )

    def __getitem__(self, queries: slice) -> "Layout":
        return Layout(self.positions[queries], self.ranges[queries], self.second_positions[queries])

    def to(self, device: torch.device, backend: Backend) -> Self:
        values = [(name, getattr(self, name)) for name in self.__dataclass_fields__]  # torch 2.11 cannot trace `vars`
        moved = {name: upload(value, device) for name, value in values if isinstance(value, Tensor)}
        return replace(self, backend=backend, **moved)  # type: ignore[arg-type]

    def split(self, own: OwnRows) -> Self:
        """For a rank that takes only its `own` tokens through the layers. `positions` stay those of all."""
        return replace(self, group=own.group)

    def of_layer(self, index: int) -> Self:
        """With what only this layer needs. Were that looked up in `attend`, each layer would be compiled apart."""
        return self

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, layer: int, scale: float | None, window: int | None) -> Tensor:
        """q [N, H, D] and k, v [N, Hkv, D] → [N, H, D]."""
        if self.group is None:
            return self._attend(q, k, v, scale=scale, window=window)
        return self.group.attend(partial(self._attend, scale=scale, window=window), self.ranges.shape[0], q, k, v)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, *, scale: float | None, window: int | None) -> Tensor:
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        return span_attention(q, k, v, self.spans(window), scale=scale, backend=self.backend)[0].transpose(0, 1)

    def spans(self, window: int | None) -> Spans:
        """Shared by all layers with this sliding window, so that their tiles are listed once."""
        if window not in self._spans:
            self._spans[window] = self._arrange(self.windowed(window))
        return self._spans[window]

    def _arrange(self, ranges: Tensor) -> Spans:
        return Spans(ranges[None], len(ranges))

    def windowed(self, window: int | None) -> Tensor:
        """The ranges [N, 4], cut to a sliding window."""
        if window is None:
            return self.ranges
        oldest = self.positions - window + 1
        ranges = self.ranges.clone()
        ranges[:, 0] += oldest.clamp(min=0)
        ranges[:, 2] += (oldest - self.second_positions).clamp(min=0)
        ranges[:, 0::2] = torch.minimum(ranges[:, 0::2], ranges[:, 1::2])
        return ranges
