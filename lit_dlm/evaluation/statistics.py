"""Estimates, and how far to trust them."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

RESAMPLES = 10_000


def pass_at(k: int, samples: int, correct: int) -> float:
    """1 − C(n − c, k) / C(n, k): the chance that k of the n samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def standard_error(values: Sequence[float]) -> float:
    """Of their mean. NaN for fewer than two values, or if one is not finite."""
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return math.nan
    return statistics.stdev(values) / math.sqrt(len(values))


def paired_interval(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """The 95% percentile bootstrap interval of Σ numerators / Σ denominators, second minus first.

    Each is [examples, 2]. Both sides of a resample have the same examples, so that an example's difficulty cancels.
    """
    generator, both = np.random.default_rng(0), np.concatenate([first, second], axis=1)
    count = len(both)
    sums = np.stack(
        [np.bincount(generator.integers(count, size=count), minlength=count) @ both for _ in range(RESAMPLES)]
    )
    sums = sums[(sums[:, 1] > 0) & (sums[:, 3] > 0)]  # a measure may apply to a few of the examples only
    low, high = np.percentile(sums[:, 2] / sums[:, 3] - sums[:, 0] / sums[:, 1], [2.5, 97.5])
    return float(low), float(high)
