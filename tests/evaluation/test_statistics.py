from itertools import combinations

import numpy as np
import pytest
import scipy.stats

from lit_dlm.evaluation.statistics import paired_interval, pass_at, standard_error


@pytest.mark.parametrize("correct", range(7))
@pytest.mark.parametrize("k", [1, 2, 5, 6])
def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_right_answer(k, correct):
    subsets = list(combinations([True] * correct + [False] * (6 - correct), k))
    assert pass_at(k, 6, correct) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_the_standard_error_is_scipys():
    assert standard_error([0.2, 0.5, 0.4]) == pytest.approx(scipy.stats.sem([0.2, 0.5, 0.4]))
    assert np.isnan(standard_error([0.2]))


def test_the_paired_interval_is_scipys():
    generator = np.random.default_rng(1)
    passes = generator.integers(1, 30, 200).astype(float)
    tokens = passes * generator.uniform(1, 5, 200)
    more = tokens + generator.normal(1, 2, 200)

    def difference(a, b, below, axis):
        return (b.sum(axis) - a.sum(axis)) / below.sum(axis)

    expected = scipy.stats.bootstrap((tokens, more, passes), difference, paired=True, method="percentile", rng=2)
    found = paired_interval(np.stack([tokens, passes], 1), np.stack([more, passes], 1))
    assert found == pytest.approx(tuple(expected.confidence_interval), abs=0.002)
