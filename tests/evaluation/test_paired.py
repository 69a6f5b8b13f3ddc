import math

import numpy as np
import pytest
from scipy import stats

from lit_dlm.evaluation.paired import paired_difference


def sums(values):
    values = np.asarray(values, dtype=float)
    return np.stack([values, np.ones_like(values)], axis=-1)


def test_without_questions_it_is_the_paired_t_interval():
    baseline, arm = [57.6, 54.7, 51.0], [53.5, 25.8, 26.2]
    found = paired_difference(sums(baseline)[:, None], sums(arm)[:, None])
    assert (found.low, found.high) == pytest.approx(tuple(stats.ttest_rel(arm, baseline).confidence_interval()))
    assert found.verdict == "cannot tell"


def test_one_seed_decides_only_between_two_ways_to_decode_one_model():
    baseline, arm = sums([[0, 1, 0, 0, 1, 0, 0, 0, 0, 0]]), sums([[1, 1, 1, 1, 1, 1, 1, 0, 1, 1]])
    apart, together = paired_difference(baseline, arm), paired_difference(baseline, arm, same_model=True)
    assert (apart.verdict, math.isnan(apart.low), apart.difference) == ("cannot tell", True, pytest.approx(0.7))
    expected = stats.ttest_rel(arm[0, :, 0], baseline[0, :, 0]).confidence_interval()
    assert (together.verdict, together.low, together.high) == ("higher", *map(pytest.approx, expected))
    assert paired_difference(arm, baseline, same_model=True).verdict == "lower"


def test_seeds_that_agree_by_chance_give_no_certainty():
    found = paired_difference(sums(np.zeros((3, 6))), sums(np.eye(6)[:3]))
    assert found.high - found.low > 0.3


def test_a_ratio_is_of_sums():
    baseline, arm = np.array([[[1, 1], [1, 9]]] * 2), np.array([[[2, 1], [2, 9]], [[3, 1], [3, 9]]])
    assert paired_difference(baseline, arm).difference == pytest.approx((0.4 + 0.6) / 2 - 0.2)


@pytest.mark.parametrize(("seeds", "by_seed", "by_question"), [(2, 1, 0), (5, 0, 2), (3, 0.2, 1)])
def test_the_interval_covers_the_true_difference_in_at_least_19_of_20_studies(seeds, by_seed, by_question, monkeypatch):
    monkeypatch.setattr("lit_dlm.evaluation.paired.MOST_SEEDS", 3)
    generator, covered = np.random.default_rng(0), 0
    for _ in range(600):
        shared = 5 * generator.normal(size=(seeds, 1)) + 5 * generator.normal(size=40)  # which pairing cancels
        effect = 1 + by_seed * generator.normal(size=(seeds, 1)) + by_question * generator.normal(size=40)
        found = paired_difference(sums(shared), sums(shared + effect + generator.normal(size=(seeds, 40))))
        covered += found.low < 1 < found.high
    assert 0.93 < covered / 600 < 0.995


def test_the_seeds_needed_are_those_of_a_power_table():
    """Cohen's: a paired t test tells half a standard deviation with 34 pairs, 4 times in 5."""
    found = paired_difference(sums([[0], [0], [0]]), sums([[-0.5], [0.5], [1.5]]))
    assert found.seeds_needed == 34
    mixed = sums([[3, -3, 0.1], [3.1, -3, 0]])
    assert paired_difference(0 * mixed + [0, 1], mixed).seeds_needed == math.inf
