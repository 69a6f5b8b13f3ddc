"""A cache whose slots are lists of pages, and passes that read and write it."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from lit_dlm.backbone.kv.cache import KVCache
from lit_dlm.backbone.kv.pages import BLANK_PAGE, PAGE, SCRAP_PAGE, PagePool, gather_pages, pages_for
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.transfer import int_tensor, pad_rows
from lit_dlm_kernels import Spans, span_attention
from lit_dlm_kernels.sizes import power_of_two

LEAST_PAGES = 8  # in each row of a padded table


class PagedCache(KVCache):
    """The engine's cache. A slot gets a page when a pass first writes there, and a copy when it writes to a shared one.

    A stepper may `store` keys of its own in the same pages, which are then shared, swapped and freed with them.
    `clears_pages` is for attention that multiplies unseen keys by zero, and so must not meet another row's NaN.
    """

    page_size = PAGE

    def __init__(self, pool: PagePool, slots: int, *, clears_pages: bool = True) -> None:
        self.pool, self.slots, self.capacity, self.clears_pages = pool, slots, 0, clears_pages
        self.pages: dict[int, list[int]] = defaultdict(list)  # by slot
        self._dense: dict[Hashable, tuple[Tensor, ...]] | None = None

    @property
    def is_dense(self) -> bool:
        return self._dense is not None

    @property
    def layers(self) -> dict[Hashable, tuple[Tensor, ...]]:  # type: ignore[override]
        """A stepper that asks for the dense tensors gets them. From then on this cache does without pages."""
        if self._dense is None:
            has_keys = any(self.pages.values())
            self._dense = {
                layer: tuple(x.clone() for x in self._gather(layer))
                for layer in self.pool.layers
                if has_keys and isinstance(layer, int)
            }
            for slot in list(self.pages):
                self.release(slot)
        return self._dense

    def reserve(self, capacity: int) -> None:
        if self.is_dense:
            super().reserve(capacity)
        self.capacity = max(self.capacity, capacity)

    def write(self, layer: Hashable, slots: Tensor, index: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """From pages, what it returns is a copy."""
        if self.is_dense:
            return super().write(layer, slots, index, k, v)
        places = [self.claim(slot, [at])[0] for slot, at in zip(slots.tolist(), index.tolist(), strict=True)]
        self.pool.write(layer, int_tensor(places), k, v)
        return self._gather(layer)

    def lay_out(self, layout: Layout, write_index: Tensor, slots: Sequence[int], widths: Sequence[int]) -> Layout:
        if self.is_dense:
            return super().lay_out(layout, write_index, slots, widths)
        index, starts, places = write_index.tolist(), [0, *accumulate(widths)], []
        for slot, (start, stop) in zip(slots, pairwise(starts), strict=True):
            places += self.claim(slot, index[start:stop])
        key_length = int(layout.ranges.numpy().max())
        return PagedLayout(
            layout.positions.contiguous(),
            layout.ranges.contiguous(),
            layout.second_positions.contiguous(),
            pool=self.pool,
            places=int_tensor(places),
            table=self.table(slots, key_length),
            row_starts=int_tensor(starts),
            width=max(widths),
            key_length=key_length,
        )

    def claim(self, slot: int, index: Sequence[int]) -> list[int]:
        """Make these keys of a slot writable, and return their places in the pool."""
        if not index:
            return []
        pool, pages, first, last = self.pool, self.pages[slot], min(index), max(index)
        for number in range(first // PAGE, min(len(pages), last // PAGE + 1)):
            if pool.sealed(shared := pages[number]) > max(0, first - number * PAGE):
                pool.release(shared)  # first, so that a full pool can evict it and hand it back
                pages[number] = pool.copy(shared)
        while len(pages) <= last // PAGE:
            pages.append(pool.take(clear=self.clears_pages))
        return [pages[at // PAGE] * PAGE + at % PAGE for at in index]

    def table(self, slots: Sequence[int], length: int) -> Tensor:
        """[R, P]: each slot's pages for `length` keys, with the blank page where it has none."""
        count = max(1, pages_for(length))
        return int_tensor([(self.pages[slot] + [BLANK_PAGE] * count)[:count] for slot in slots])

    def window(self, slots: Sequence[int], ranges: Tensor, *, widest: int, static: bool) -> tuple[Tensor, Tensor, int]:
        """The pages [R, P] from each row's first range on, `ranges` [R, 4] counted from there, and how far they reach.

        With `static`, for a recorded or compiled call, P is padded to a few sizes, up to the pages of `widest` keys.
        """
        skipped = ranges[:, :1] // PAGE
        ranges = ranges - skipped * PAGE
        length = int(ranges.max())
        pages = pages_for(length)
        if static:
            pages = min(max(LEAST_PAGES, power_of_two(pages)), 1 + pages_for(widest))
        table = self.table(slots, (int(skipped.max()) + pages) * PAGE).gather(1, skipped + torch.arange(pages))
        return table, ranges, length

    @staticmethod
    def places(layout: Layout) -> Tensor:
        """[N]: where a pass over this cache writes each of its tokens."""
        assert isinstance(layout, PagedLayout)
        return layout.places

    def store(self, layer: Hashable, places: Tensor, k: Tensor, v: Tensor) -> None:
        """Put k, v [N, Hkv, D] at `places` [N], from `places` or `claim`. The backbone's layers are the integers."""
        self.pool.write(layer, places, k, v)

    def read(self, layer: Hashable, table: Tensor, length: int | None) -> tuple[Tensor, Tensor]:
        """Keys and values [R, Hkv, length, D] from the pages `table` [R, P]. A recorded call takes all, with None."""
        keys, values = (gather_pages(x, table, length) for x in self.pool.layers[layer])
        return keys, values

    def release(self, slot: int) -> None:
        # The last page first, so that a prefix is evicted from its end.
        for page in reversed(self.pages.pop(slot, [])):
            self.pool.release(page)

    def _gather(self, layer: Hashable) -> tuple[Tensor, Tensor]:
        table = self.table(range(self.slots), self.capacity)
        keys, values = (
            gather_pages(x, table.to(x.device), None)[:, :, : self.capacity] for x in self.pool.layers[layer]
        )
        return keys, values


@dataclass
class PagedLayout(Layout):
    """A pass whose ranges refer to each row's own keys, after the pass has written its tokens to `places`.

    Key j of row r lies at the place `table[r, j // PAGE] · PAGE + j % PAGE`. The table covers every range, and every
    tensor is contiguous int64. Tokens from `row_starts[-1]` on are padding: they belong to no row and see nothing.
    """

    pool: PagePool
    places: Tensor  # [N]
    table: Tensor  # [R, P]
    row_starts: Tensor  # [R + 1] row r has the tokens from row_starts[r] to row_starts[r + 1], which may be none
    width: int  # no row has more tokens
    key_length: int | None  # no range goes further. None if the pass is recorded, and must serve any length
    _grid: list[Tensor] = field(default_factory=list, init=False, repr=False)

    def padded(self, tokens: int, rows: int, width: int, pages: int) -> "PagedLayout":
        table = np.full((rows, pages), BLANK_PAGE, dtype=np.int64)
        table[: self.table.shape[0], : self.table.shape[1]] = self.table.numpy()
        return PagedLayout(
            pad_rows(self.positions, tokens, 0),
            pad_rows(self.ranges, tokens, 0),
            pad_rows(self.second_positions, tokens, 0),
            pool=self.pool,
            places=pad_rows(self.places, tokens, SCRAP_PAGE * PAGE),
            table=torch.from_numpy(table),
            row_starts=pad_rows(self.row_starts, rows + 1),
            width=width,
            key_length=None,
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, layer: int, scale: float | None, window: int | None) -> Tensor:
        """For a decoder that cannot read pages in place: this gathers each row's keys, and pads its queries."""
        keys, values = (gather_pages(x, self.table, self.key_length) for x in self.pool.write(layer, self.places, k, v))
        spans, grid = self.spans(window), self._on_grid(q).transpose(1, 2)
        out = span_attention(grid, keys, values, spans, scale=scale, backend=self.backend).transpose(1, 2).flatten(0, 1)
        return out if self._fills_grid() else out[self._cells()[2]]

    def _arrange(self, ranges: Tensor) -> Spans:
        grid = self._on_grid(ranges) if self._fills_grid() else self._on_grid(ranges) * self._cells()[1][..., None]
        return Spans(grid, self.table.shape[1] * PAGE if self.key_length is None else self.key_length)

    def _fills_grid(self) -> bool:
        return self.key_length is not None and len(self.places) == len(self.table) * self.width

    def _on_grid(self, flat: Tensor) -> Tensor:
        """[N, ...] → [R, width, ...]"""
        return flat.unflatten(0, (-1, self.width)) if self._fills_grid() else flat[self._cells()[0]]

    def _cells(self) -> list[Tensor]:
        """The token in each cell of the grid, whether the cell has one, and the cell of each token."""
        if not self._grid:
            starts, stops, count = self.row_starts[:-1], self.row_starts[1:], len(self.places)
            tokens = starts[:, None] + torch.arange(self.width, device=starts.device)
            index = torch.arange(count, device=starts.device)
            row = (index[:, None] >= starts[1:]).sum(1)
            cells = row * self.width + (index - starts[row]).clamp(max=self.width - 1)
            self._grid = [tokens.clamp(max=count - 1), tokens < stops[:, None], cells]
        return self._grid
