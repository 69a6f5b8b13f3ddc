"""Cutting a step's examples into shares of equal numbers of tokens."""

from bisect import bisect_left

import numpy as np


def share_edges(lengths: np.ndarray, shares: int) -> list[int]:
    """[shares + 1] indices that cut the examples so that the largest share is as small as it can be.

    The examples keep their order, on which a step's noise depends. Among such cuts, it takes the most even.
    """
    before = np.r_[0, lengths.cumsum()].tolist()  # the tokens before each edge

    def earliest_edges(most: int) -> list[int]:
        edges = [len(lengths)]
        for _ in range(shares):
            edges.append(bisect_left(before, before[edges[-1]] - most))
        return edges[::-1]

    most = bisect_left(range(before[-1] + 1), True, key=lambda most: earliest_edges(most)[0] == 0)
    edges = [0]
    for done, earliest in enumerate(earliest_edges(most)[1:]):
        start = before[edges[-1]]
        even = start + (before[-1] - start) / (shares - done)
        above, latest = bisect_left(before, even), bisect_left(before, start + most + 1) - 1
        nearest = above - (above > edges[-1] and even - before[above - 1] <= before[above] - even)
        edges.append(min(max(nearest, earliest), latest))
    return edges
