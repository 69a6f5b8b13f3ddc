"""The difference between two arms of a study, which have the same seeds and answer the same questions."""

import math
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

POWER = 0.8
MOST_SEEDS = 1000


class PairedDifference(NamedTuple):
    difference: float
    low: float  # of the 95% interval; NaN if there is none
    high: float
    seeds_needed: float  # to tell a difference of this size with a chance of `POWER`; infinite if no number would

    @property
    def verdict(self) -> Literal["higher", "lower", "cannot tell"]:
        return "higher" if self.low > 0 else "lower" if self.high < 0 else "cannot tell"


def paired_difference(baseline: np.ndarray, arm: np.ndarray, *, same_model: bool = False) -> PairedDifference:
    """The mean over seeds of Σ numerators / Σ denominators, arm minus baseline. Each is [seeds, questions, 2].

    Seeds and questions are crossed random effects, so the interval is for other seeds and other questions at once.
    Each part of the variance has Student's factor for its own degrees of freedom (Banerjee's interval): pooled ones
    would be too narrow for two or three seeds. One seed gives an interval only for two ways to decode the `same_model`,
    and that says nothing of other models.
    """
    cells = _linearised(arm) - _linearised(baseline)
    (seeds, questions), mean = cells.shape, float(cells.mean())
    if not math.isfinite(mean) or (seeds == 1 and not (same_model and questions > 1)):
        return PairedDifference(mean, math.nan, math.nan, math.nan)
    by_seed, by_question = cells.mean(1), cells.mean(0)
    between_seeds = by_seed.var(ddof=1) if seeds > 1 else 0.0
    from_questions = by_question.var(ddof=1) / questions if questions > 1 else 0.0
    residual = ((cells - by_seed[:, None] - by_question + mean) ** 2).sum() / max(1, (seeds - 1) * (questions - 1))
    # What belongs to one seed on one question is in the seeds' spread already.
    from_questions = max(0.0, from_questions - residual / (seeds * questions))

    def margin(count: np.ndarray, *levels: float) -> np.ndarray:
        def squared(variance: np.ndarray | float, degrees: np.ndarray | int) -> np.ndarray | float:
            return variance * sum(stdtrit(np.maximum(1, degrees), level) for level in levels) ** 2

        # A few seeds may agree by chance, but cannot truly vary less than their answers make them.
        least = squared(residual / (count * questions), (count - 1) * (questions - 1))
        of_seeds = np.maximum(squared(between_seeds / count, count - 1), least)
        return np.sqrt(of_seeds + squared(from_questions, questions - 1))

    half = float(margin(np.array([seeds]), 0.975)[0])
    counts = np.arange(2, MOST_SEEDS + 1)
    enough = counts[margin(counts, 0.975, POWER) < abs(mean)]
    needed = math.nan if seeds == 1 else float(enough[0]) if len(enough) else math.inf
    return PairedDifference(mean, mean - half, mean + half, needed)


def _linearised(sums: np.ndarray) -> np.ndarray:
    """[seeds, questions], whose mean over the questions is each seed's ratio, and varies as that does."""
    above, below = sums[..., 0], sums[..., 1]
    ratio = above.sum(1, keepdims=True) / below.sum(1, keepdims=True)
    return ratio + (above - ratio * below) / below.mean(1, keepdims=True)
