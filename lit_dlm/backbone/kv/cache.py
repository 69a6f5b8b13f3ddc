"""The key-value cache, and passes that read and write it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.transfer import int_tensor
from lit_dlm_kernels import Spans, span_attention
from lit_dlm_kernels.sizes import power_of_two


class KVCache:
    """Keys and values for `slots` rows. It knows no lengths: a key counts only when a span covers it.

    This one is dense. The engine hands a stepper one whose slots are made of pages.
    """

    def __init__(self, slots: int, capacity: int) -> None:
        self.slots = slots
        self.capacity = capacity
        # Keys and values, each [slots, Hkv, capacity, D], made at a layer's first write.
        self.layers: dict[Hashable, tuple[Tensor, ...]] = {}

    def reserve(self, capacity: int) -> None:
        """Grow to at least `capacity` keys a row, keeping what is there."""
        if capacity > self.capacity:
            for layer, stored in self.layers.items():
                self.layers[layer] = tuple(F.pad(x, (0, 0, 0, capacity - self.capacity)) for x in stored)
            self.capacity = capacity

    def write(self, layer: Hashable, slots: Tensor, index: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Put k, v [N, Hkv, D] at (slots, index), and return the layer's storage."""
        if layer not in self.layers:
            shape = (self.slots, k.shape[1], self.capacity, k.shape[2])
            self.layers[layer] = k.new_zeros(shape), v.new_zeros(shape)
        keys, values = self.layers[layer]
        keys[slots, :, index] = k
        values[slots, :, index] = v
        return keys, values

    def lay_out(self, layout: Layout, write_index: Tensor, slots: Sequence[int], widths: Sequence[int]) -> Layout:
        """A pass over this cache. The first `widths[0]` queries of `layout` belong to `slots[0]`, and so on."""
        return CachedLayout.over(self, layout, write_index, slots, widths)


@dataclass
class CachedLayout(Layout):
    """A pass whose ranges refer to each row's slot of a cache, after the pass has written to it.

    Only attention sees the rows side by side, padded to `width` queries. All other layers get the flat list.
    """

    cache: KVCache
    slots: Tensor  # [N]
    write_index: Tensor  # [N]
    cells: Tensor | None  # [N] each query's place in the padded grid, unless the queries fill it in order
    first_slot: int
    rows: int
    width: int
    key_length: int

    @classmethod
    def over(
        cls, cache: KVCache, layout: Layout, write_index: Tensor, slots: Sequence[int], widths: Sequence[int]
    ) -> "CachedLayout":
        """The first `widths[0]` queries of `layout` belong to `slots[0]`, and so on, in rising order of slot."""
        first, width = slots[0], max(widths)
        slot_of_query = np.repeat(slots, widths)
        cells = None
        if len(slot_of_query) < (slots[-1] + 1 - first) * width:
            columns = np.concatenate([np.arange(count) for count in widths])
            cells = torch.from_numpy((slot_of_query - first) * width + columns)
        return cls(
            layout.positions,
            layout.ranges,
            layout.second_positions,
            cache=cache,
            slots=torch.from_numpy(slot_of_query),
            write_index=write_index,
            cells=cells,
            first_slot=first,
            rows=slots[-1] + 1 - first,
            width=width,
            key_length=int(layout.ranges.max()),
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, layer: int, scale: float | None, window: int | None) -> Tensor:
        keys, values = self.cache.write(layer, self.slots, self.write_index, k, v)
        used = slice(self.first_slot, self.first_slot + self.rows), slice(None), slice(self.key_length)
        grid = self._on_grid(q).transpose(1, 2)
        out = span_attention(grid, keys[used], values[used], self.spans(window), scale=scale, backend=self.backend)
        out = out.transpose(1, 2).flatten(0, 1)
        return out if self.cells is None else out[self.cells]

    def _arrange(self, ranges: Tensor) -> Spans:
        return Spans(self._on_grid(ranges), self.key_length)

    def _on_grid(self, flat: Tensor) -> Tensor:
        """[N, ...] → [rows, width, ...], with zeros (empty ranges) where a row has no query."""
        if self.cells is not None:
            flat = flat.new_zeros(self.rows * self.width, *flat.shape[1:]).index_copy_(0, self.cells, flat)
        return flat.view(self.rows, self.width, *flat.shape[1:])


class Pass(NamedTuple):
    """The input of one pass over the cache. A negative token id holds the place of what only the device has yet."""

    token_ids: Tensor  # [N]
    layout: Layout

    @staticmethod
    def places(first: int, count: int) -> range:
        """The ids that stand for `count` supplied inputs, from the `first` on."""
        return range(-1 - first, -1 - first - count, -1)

    def fill(self, own: Tensor, supplied: Tensor) -> Tensor:
        """`own` [N, ...], with the inputs `supplied` [n, ...] in their places."""
        is_place = (self.token_ids < 0).view(-1, *[1] * (own.ndim - 1))
        return torch.where(is_place, supplied[(-1 - self.token_ids).clamp(min=0)], own)


class Segment(NamedTuple):
    """Consecutive tokens of one row, each stored at its position and seeing the row from its start."""

    slot: int
    start: int
    token_ids: Sequence[int]
    ends: Sequence[int]  # one past the last position that each token sees

    @classmethod
    def block_causal(cls, slot: int, start: int, token_ids: Sequence[int], block_size: int = 1) -> "Segment":
        """Each token sees up to the end of its block, or of the segment. Blocks of one are plain causal."""
        stop = start + len(token_ids)
        ends = [min((position // block_size + 1) * block_size, stop) for position in range(start, stop)]
        return cls(slot, start, token_ids, ends)


def lay_out_segments(cache: KVCache, segments: Sequence[Segment]) -> Pass:
    """The token ids and layout of one pass over these segments, which come in rising order of slot."""
    tokens, positions, ranges = [], list[int](), list[int]()
    for segment in segments:
        positions += range(segment.start, segment.start + len(segment.ends))
        for token, end in zip(segment.token_ids, segment.ends, strict=True):
            tokens.append(token)
            ranges += 0, end, 0, 0
    layout = Layout(int_tensor(positions), int_tensor(ranges, (-1, 4)), int_tensor([0] * len(tokens)))
    slots, widths = [segment.slot for segment in segments], [len(segment.ends) for segment in segments]
    return Pass(int_tensor(tokens), cache.lay_out(layout, layout.positions, slots, widths))


def round_up(count: int) -> int:
    """To the next of 1, 2, 3, 4, 6, 8, 12, 16, 24, …"""
    power = power_of_two(count)
    return 3 * power // 4 if count <= 3 * power // 4 else power
