"""Cut the queries into tiles, find the keys that each tile needs, and batch tiles of like width."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_dlm_kernels.spans import Spans, additive_mask, split_into_tiles, visible_keys
from lit_dlm_kernels.torch_backend.prefixes import SharedPrefix, split_off_prefixes

# Bounds the keys gathered for one call, so that they are still in cache when they are used.
MAX_KEYS_PER_BATCH = 2048
# One more call costs about as much as this many padded (query, key) pairs.
MAX_PADDED_PAIRS_PER_BATCH = 8192
# Wider tiles rebuild their mask on each use. Keeping them all would take memory quadratic in the length.
MAX_KEPT_WIDTH = 512
# Rows of scores fill whole vector registers.
WIDTH_MULTIPLE = 16


@dataclass
class TileBatch:
    """n tiles of T queries. Each has `width` slots, which hold the keys that any of its queries sees.

    The keys of a tile are 2T sorted, disjoint and mostly empty runs, laid end to end in the slots.
    """

    tiles: Tensor  # [n], among the tiles of all rows
    slot_ranges: Tensor  # [n, T, 4], the queries' ranges counted in slots
    run_ends: Tensor  # [n, 2T], the slot after each run
    run_shifts: Tensor  # [n, 2T], key − slot within each run, with keys counted through all rows
    width: int
    dtype: torch.dtype
    _kept: tuple[Tensor, Tensor] | None = None

    def keys_and_mask(self) -> tuple[Tensor, Tensor]:
        """The key in each slot [n · width], and the additive mask [n, 1, T, width]."""
        if self._kept is not None:
            return self._kept
        # Spare slots repeat the tile's last key. No range reaches them.
        slots = torch.arange(self.width, device=self.tiles.device).minimum(self.run_ends[:, -1:] - 1)
        runs = torch.searchsorted(self.run_ends, slots, right=True)
        keys = (slots + self.run_shifts.gather(1, runs)).flatten()
        mask = additive_mask(visible_keys(self.slot_ranges, self.width), self.dtype).unsqueeze(1)
        if self.width <= MAX_KEPT_WIDTH:
            self._kept = keys, mask
        return keys, mask


@dataclass
class TilePlan:
    """Each visible (query, key) pair is in one shared prefix or in one batch of tiles."""

    prefixes: list[SharedPrefix]
    tile_size: int
    batches: list[TileBatch]  # Tiles that see nothing are in none of them.


def plan_tiles(spans: Spans, dtype: torch.dtype) -> TilePlan:
    prefixes, ranges = split_off_prefixes(spans.ranges, WIDTH_MULTIPLE)
    tile_size = _choose_tile_size(ranges)
    batches = _batch_tiles(split_into_tiles(ranges, tile_size), spans.key_length, dtype)
    return TilePlan(prefixes, tile_size, batches)


def _batch_tiles(tiled: Tensor, key_length: int, dtype: torch.dtype) -> list[TileBatch]:
    """Sort each tile's ranges by start. What a range adds to those before it is one run of keys."""
    _, tiles_per_row, tile_size, _ = tiled.shape
    starts, ends = tiled.reshape(-1, 2 * tile_size, 2).unbind(-1)
    lengths = (ends - starts).clamp(min=0)

    starts, order = starts.sort(dim=1)
    reach = (starts + lengths.gather(1, order)).cummax(1).values
    run_starts = torch.cat([starts[:, :1], starts[:, 1:].maximum(reach[:, :-1])], dim=1)
    run_ends = (reach - run_starts).cumsum(1)
    run_shifts = reach - run_ends

    # The keys between a range's start and its run have no gap, so the run's shift holds for all of it.
    slot_starts = torch.empty_like(starts).scatter_(1, order, starts - run_shifts)
    slot_ranges = torch.stack([slot_starts, slot_starts + lengths], dim=-1).view(-1, tile_size, 4).int()
    rows = torch.arange(len(starts), device=starts.device) // tiles_per_row
    run_shifts += rows.unsqueeze(1) * key_length

    widths, widest_first = _round_up(run_ends[:, -1], WIDTH_MULTIPLE).sort(descending=True, stable=True)
    batches = []
    for members, width in _group_by_width(widths[widths > 0].tolist(), tile_size):
        tiles = widest_first[members]
        batches.append(TileBatch(tiles, slot_ranges[tiles], run_ends[tiles], run_shifts[tiles], width, dtype))
    return batches


def _choose_tile_size(ranges: Tensor) -> int:
    """A larger tile gathers each key less often, but computes more pairs that its mask then hides."""
    keys_per_query = (ranges[..., 1::2] - ranges[..., ::2]).clamp(min=0).sum(-1).float().mean().item()
    tile_size = 32 if keys_per_query < 128 else 64 if keys_per_query < 512 else 128
    return min(tile_size, ranges.shape[1])


def _group_by_width(widths: list[int], tile_size: int) -> Iterator[tuple[slice, int]]:
    """Split descending widths into batches, each padded to the width of its first tile."""
    first = padded_pairs = 0
    for tile, width in enumerate(widths):
        padded_pairs += (widths[first] - width) * tile_size
        keys = (tile + 1 - first) * widths[first]
        if tile > first and (padded_pairs > MAX_PADDED_PAIRS_PER_BATCH or keys > MAX_KEYS_PER_BATCH):
            yield slice(first, tile), widths[first]
            first, padded_pairs = tile, 0
    if widths:
        yield slice(first, len(widths)), widths[first]


def _round_up(values: Tensor, multiple: int) -> Tensor:
    return values + -values % multiple
