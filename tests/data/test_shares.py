from itertools import combinations_with_replacement, pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lit_dlm.data.batching.shares import share_edges


def largest(lengths, edges):
    return max(sum(lengths[start:stop]) for start, stop in pairwise(edges))


@given(st.lists(st.integers(1, 50), min_size=1, max_size=7), st.integers(1, 4))
def test_no_other_cut_has_a_smaller_largest_share(lengths, shares):
    edges = share_edges(np.array(lengths), shares)
    assert (len(edges), edges[0], edges[-1], sorted(edges)) == (shares + 1, 0, len(lengths), edges)
    cuts = combinations_with_replacement(range(len(lengths) + 1), shares - 1)
    assert largest(lengths, edges) == min(largest(lengths, [0, *cut, len(lengths)]) for cut in cuts)


def test_equal_examples_are_shared_evenly_and_a_long_one_goes_alone():
    assert sorted(np.diff(share_edges(np.full(9, 10), 4))) == [2, 2, 2, 3]
    assert share_edges(np.array([90, 30, 30, 30]), 2) == [0, 1, 4]
