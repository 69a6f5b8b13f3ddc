"""In a long document most of the work is whole runs of queries reading one prefix of keys.

Such a rectangle needs neither a mask nor a gather, so it is cut out of the ranges and run in place.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_dlm_kernels.spans import split_into_tiles

# The CPU kernel is fastest on tall rectangles, so those are cut first, and lower ones from what they leave.
QUERIES_PER_PREFIX = (1024, 256)
MIN_PREFIX_KEYS = 128


class SharedPrefix(NamedTuple):
    """Each of these queries sees each of these keys. Both are indices into [B, heads, T, ...]."""

    queries: tuple[slice, slice, slice]
    keys: tuple[slice, slice, slice]


def split_off_prefixes(ranges: Tensor, multiple: int) -> tuple[list[SharedPrefix], Tensor]:
    """The shared prefixes, with lengths a multiple of `multiple`, and the ranges [B, Tq, 4] that remain."""
    prefixes = []
    for height in QUERIES_PER_PREFIX:
        found, ranges = _split_off(ranges, multiple, height)
        prefixes += found
    return prefixes, ranges


def _split_off(ranges: Tensor, multiple: int, height: int) -> tuple[list[SharedPrefix], Tensor]:
    remaining = split_into_tiles(ranges, height).clone()
    start1, end1, start2, end2 = remaining.unbind(-1)
    starts = start1.amin(-1)
    # Stop before any second range, which would count keys twice. Leave every query one key as well,
    # so that the two softmaxes to be merged are never empty.
    limits = torch.where(start2 < end2, start2.minimum(end1 - 1), end1 - 1).amin(-1)
    lengths = (limits - starts) // multiple * multiple
    shared = (start1.amax(-1) == starts) & (lengths >= MIN_PREFIX_KEYS)
    start1 += (shared * lengths).unsqueeze(-1)

    prefixes = []
    for row, run, start, length in torch.column_stack([shared.nonzero(), starts[shared], lengths[shared]]).tolist():
        all_heads = slice(row, row + 1), slice(None)
        queries = slice(run * height, (run + 1) * height)
        prefixes.append(SharedPrefix((*all_heads, queries), (*all_heads, slice(start, start + length))))
    return prefixes, remaining.flatten(1, 2)[:, : ranges.shape[1]]
