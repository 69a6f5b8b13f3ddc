"""Which tiles of the score matrix the kernels visit. Built on the device, with no host sync.

A tile is *full* when each of its queries sees each of its keys, and an *edge* when only some do.
A list is a row of int32: (number of full tiles, number of full and edge tiles, the full tiles,
the edge tiles, the rest). A tile that overhangs the last query or key is never full.
"""

import torch
from torch import Tensor

from lit_dlm_kernels.spans import Spans, split_into_tiles

UNSEEN, EDGE, FULL = 0, 1, 2


def key_tile_lists(spans: Spans, query_tile: int, key_tile: int) -> Tensor:
    """For each query tile, the key tiles that it sees: [B, query tiles, 2 + key tiles]."""
    return _to_lists(spans.cached(classify_tiles, query_tile, key_tile))


def query_tile_lists(spans: Spans, query_tile: int, key_tile: int) -> Tensor:
    """For each key tile, the query tiles that see it: [B, key tiles, 2 + query tiles]."""
    return _to_lists(spans.cached(classify_tiles, query_tile, key_tile).mT)


def classify_tiles(spans: Spans, query_tile: int, key_tile: int) -> Tensor:
    """UNSEEN, EDGE or FULL for each tile: [B, query tiles, key tiles]."""
    starts, ends = _disjoint_ranges(split_into_tiles(spans.ranges, query_tile))
    key_tiles = -(-spans.key_length // key_tile)
    touching = _count_covers(starts // key_tile, -(-ends // key_tile), starts < ends, key_tiles)
    first, last = -(-starts // key_tile), ends // key_tile
    containing = _count_covers(first, last, first < last, key_tiles)
    return (touching > 0).to(torch.int8) + (containing == query_tile)


def _disjoint_ranges(ranges: Tensor) -> tuple[Tensor, Tensor]:
    """Join the two ranges of a query where they meet: [..., T, 4] → starts and ends [..., 2T]."""
    start1, end1, start2, end2 = ranges.unbind(-1)
    meet = (start1 <= end2) & (start2 <= end1) & (start1 < end1) & (start2 < end2)
    start1 = torch.where(meet, start1.minimum(start2), start1)
    end1 = torch.where(meet, end1.maximum(end2), end1)
    end2 = torch.where(meet, start2, end2)
    return torch.cat([start1, start2], dim=-1), torch.cat([end1, end2], dim=-1)


def _count_covers(starts: Tensor, ends: Tensor, counted: Tensor, size: int) -> Tensor:
    """How many of the counted intervals [start, end) hold each of 0 … size − 1."""
    weight = counted.int()
    steps = weight.new_zeros(*starts.shape[:-1], size + 1)
    steps.scatter_add_(-1, starts, weight).scatter_add_(-1, ends, -weight)
    return steps[..., :-1].cumsum(-1, dtype=torch.int32)


def _to_lists(kinds: Tensor) -> Tensor:
    counts = [(kinds >= kind).sum(-1, keepdim=True) for kind in (FULL, EDGE)]
    order = kinds.argsort(dim=-1, descending=True, stable=True)
    return torch.cat([*counts, order], dim=-1).int().contiguous()
