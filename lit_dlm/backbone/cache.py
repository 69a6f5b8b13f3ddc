"""The key-value cache, and passes that read and write it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_dlm.backbone.layout import Layout
from lit_dlm_kernels import Spans, span_attention


class KVCache:
    """Keys and values for `slots` rows. It knows no lengths: a key counts only when a span covers it."""

    def __init__(self, slots: int, capacity: int) -> None:
        self.slots = slots
        self.capacity = capacity
        self.layers: dict[int, Tensor] = {}  # [2, slots, Hkv, capacity, D], made at a layer's first write

    def reserve(self, capacity: int) -> None:
        """Grow to at least `capacity` keys a row, keeping what is there."""
        if capacity > self.capacity:
            for layer, stored in self.layers.items():
                self.layers[layer] = torch.nn.functional.pad(stored, (0, 0, 0, capacity - stored.shape[3]))
            self.capacity = capacity

    def write(self, layer: int, slots: Tensor, index: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Put k, v [N, Hkv, D] at (slots, index), and return the layer's storage."""
        if layer not in self.layers:
            self.layers[layer] = k.new_zeros(2, self.slots, k.shape[1], self.capacity, k.shape[2])
        stored = self.layers[layer]
        stored[0][slots, :, index] = k
        stored[1][slots, :, index] = v
        return stored


@dataclass
class CachedLayout(Layout):
    """A pass whose ranges refer to each row's slot of a cache, after the pass has written to it.

    Only attention sees the rows side by side, padded to `width` queries. All other layers get the flat list.
    """

    cache: KVCache
    slots: Tensor  # [N]
    write_index: Tensor  # [N]
    cells: Tensor | None  # [N] each query's place in the padded grid, unless the queries fill it in order
    slot_range: slice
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
            slot_range=slice(first, slots[-1] + 1),
            width=width,
            key_length=int(layout.ranges.max()),
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, layer: int, scale: float | None, window: int | None) -> Tensor:
        stored = self.cache.write(layer, self.slots, self.write_index, k, v)
        keys, values = stored[:, self.slot_range, :, : self.key_length]
        grid = self._on_grid(q).transpose(1, 2)
        out = span_attention(grid, keys, values, self.spans(window), scale=scale, backend=self.backend)
        out = out.transpose(1, 2).flatten(0, 1)
        return out if self.cells is None else out[self.cells]

    def _arrange(self, ranges: Tensor) -> Spans:
        return Spans(self._on_grid(ranges), self.key_length)

    def _on_grid(self, flat: Tensor) -> Tensor:
        """[N, ...] → [rows, width, ...], with zeros (empty ranges) where a row has no query."""
        if self.cells is not None:
            rows = self.slot_range.stop - self.slot_range.start
            flat = flat.new_zeros(rows * self.width, *flat.shape[1:]).index_copy_(0, self.cells, flat)
        return flat.unflatten(0, (-1, self.width))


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


def lay_out_segments(cache: KVCache, segments: Sequence[Segment]) -> tuple[Tensor, CachedLayout]:
    """The token ids [N] and the layout of one pass over segments in rising order of slot."""
    table = [
        (token, position, 0, end, 0, 0)
        for segment in segments
        for position, (token, end) in enumerate(zip(segment.token_ids, segment.ends, strict=True), segment.start)
    ]
    columns = torch.from_numpy(np.array(table, dtype=np.int64))
    layout = Layout(columns[:, 1], columns[:, 2:], columns[:, 2])
    slots, widths = [segment.slot for segment in segments], [len(segment.ends) for segment in segments]
    return columns[:, 0], CachedLayout.over(cache, layout, layout.positions, slots, widths)
