import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from lit_dlm.analysis.differences import describe
from lit_dlm.evaluation.paired import paired_difference
from lit_dlm.runs.sweeping import comparing
from lit_dlm.runs.sweeping.file import Sweep


def sums(values):
    values = np.asarray(values, dtype=float)
    return np.stack([values, np.ones_like(values)], axis=-1)


def test_without_questions_it_is_the_paired_t_interval():
    baseline, arm = [57.6, 54.7, 51.0], [53.5, 25.8, 26.2]
    found = paired_difference(sums(baseline)[:, None], sums(arm)[:, None])
    assert (found.low, found.high) == pytest.approx(tuple(stats.ttest_rel(arm, baseline).confidence_interval()))
    assert found.verdict == "cannot tell"


def test_one_seed_decides_only_between_two_ways_to_decode_one_model():
    baseline, arm = sums([[0, 1, 0, 0, 2, 0, 0, 0, 0, 0]]), sums([[1, 1, 1, 1, 2, 1, 1, 0, 1, 1]])
    apart, together = paired_difference(baseline, arm), paired_difference(baseline, arm, same_model=True)
    assert (apart.verdict, math.isnan(apart.low), apart.difference) == ("cannot tell", True, pytest.approx(0.7))
    expected = stats.ttest_rel(arm[0, :, 0], baseline[0, :, 0]).confidence_interval()
    assert (together.verdict, together.low, together.high) == ("higher", *map(pytest.approx, expected))
    assert paired_difference(arm, baseline, same_model=True).verdict == "lower"


def test_seeds_that_agree_by_chance_give_no_certainty():
    found = paired_difference(sums(np.zeros((3, 6))), sums(np.eye(6)[:3]))
    assert found.high - found.low > 0.3


@pytest.mark.parametrize("differing", [0, 2, 4, 6, 12])
def test_a_few_differing_answers_decide_only_if_mcnemars_exact_test_does(differing):
    found = paired_difference(sums([np.zeros(128)]), sums([np.arange(128) < differing]), same_model=True)
    assert (found.verdict == "higher") == (2 * 0.5**differing < 0.05)
    assert found.high - found.low > 3 / 128


def test_arms_with_other_questions_get_welchs_variance():
    generator = np.random.default_rng(0)
    baseline, arm = generator.normal(size=200), generator.normal(size=300)
    found = paired_difference(sums([baseline] * 3), sums([arm] * 3), same_questions=False)
    expected = stats.ttest_ind(arm, baseline, equal_var=False).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(expected), abs=1e-3)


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


def test_a_sweep_counts_the_seeds_that_it_compares_and_keeps_an_arm_whose_measure_is_never_finite():
    values = {"base": [1, 2, 3], "some": [2, None, 5], "none": [None] * 3}
    sweep = Sweep.parse(
        {"base": "b", "seeds": [0, 1, 2], "grid": {"arm": {x: {} for x in values}}, "measures": ["m"]}, ""
    )
    settings = list(sweep.settings({}, {}))
    tests = [
        comparing.Tested(SimpleNamespace(seed=seed, config={}), setting, {"m": value}, "", {})
        for setting in settings
        for seed, value in enumerate(values[setting.labels["arm"]])
    ]
    some, none = comparing.differences(sweep, settings, tests).to_dict("records")
    assert (some["seeds"], some["difference"], some["baseline"]) == (2, 1.5, 2)
    assert describe(none)[-2:] == ["0, seeds only", "cannot tell: the measure is not finite"]
