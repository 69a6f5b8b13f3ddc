"""Which tiles of the score matrix the kernels visit. Built on the device, with no host sync.

A tile is *full* when each of its queries sees each of its keys, and an *edge* when only some do.
A list is a row of int32: (number of full tiles, number of full and edge tiles, the full tiles,
the edge tiles, the rest). A tile that overhangs the last query or key is never full.
"""

import torch
from torch import Tensor

from lit_dlm_kernels.spans import Spans, split_into_tiles
from lit_dlm_kernels.triton_backend.configs import Configs

UNSEEN, EDGE, FULL = 0, 1, 2


def forward_lists(spans: Spans, configs: Configs) -> list[Tensor]:
    """The ranges as int32 [B, 4, Tq], so that a tile reads each bound as one vector, and the forward kernel's lists."""
    return [spans.ranges.mT.int().contiguous(), key_tile_lists(spans, *configs.forward[:2]).flatten()]


def training_lists(spans: Spans, configs: Configs) -> list[Tensor]:
    """`forward_lists`, then the lists of the kernel for dQ and of the kernel for dK and dV."""
    return [
        *spans.cached(forward_lists, configs),
        key_tile_lists(spans, *configs.query_gradient[:2]).flatten(),
        query_tile_lists(spans, *configs.key_gradient[:2]).flatten(),
    ]


def empty_training_lists(ranges: Tensor, key_length: int, configs: Configs) -> list[Tensor]:
    """Tensors shaped like `training_lists`, for lengths that may be symbolic.

    The lists are flat because the compiler would build a second graph when a count of tiles is 1.
    """
    batch, queries, _ = ranges.shape
    forward, query_gradient, key_gradient = (
        ((queries + config.query_tile - 1) // config.query_tile, (key_length + config.key_tile - 1) // config.key_tile)
        for config in configs
    )
    sizes = [(batch * lists * (2 + tiles),) for lists, tiles in (forward, query_gradient, key_gradient[::-1])]
    return [ranges.new_empty(shape, dtype=torch.int32) for shape in [(batch, 4, queries), *sizes]]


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
