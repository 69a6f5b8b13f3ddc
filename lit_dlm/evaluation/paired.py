"""The difference between two arms of a study, which have the same seeds, and mostly the same questions."""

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


class _QuestionNoise(NamedTuple):
    """What the choice of questions adds to the variance of a mean."""

    shared: float  # by all seeds
    residual: float  # of one seed on one question
    questions: int

    @classmethod
    def of(cls, cells: np.ndarray, *, is_binary: bool) -> "_QuestionNoise":
        (seeds, questions), by_question = cells.shape, cells.mean(0)
        rest = cells - cells.mean(1, keepdims=True) - by_question + cells.mean()
        residual = (rest**2).sum() / max(1, (seeds - 1) * (questions - 1))
        # What belongs to one seed on one question is in the seeds' spread already.
        shared = max(0.0, (by_question.var(ddof=1) - residual / seeds) / questions) if questions > 1 else 0.0
        # As in Agresti and Min's interval, one more answer is taken to differ: if none do, that proves no equality.
        return cls(shared + (is_binary and questions > 1) / questions**2, residual, questions)


def paired_difference(
    baseline: np.ndarray, arm: np.ndarray, *, same_model: bool = False, same_questions: bool = True
) -> PairedDifference:
    """The mean over seeds of Σ numerators / Σ denominators, arm minus baseline. Each is [seeds, questions, 2].

    Seeds and questions are crossed random effects, so the interval is for other seeds and other questions at once.
    Each part of the variance has Student's factor for its own degrees of freedom (Banerjee's interval): pooled ones
    would be too narrow for two or three seeds. One seed gives an interval only for two ways to decode the `same_model`,
    and that says nothing of other models. Without the `same_questions`, each side's add their own variance.
    """
    sides = _linearised(arm), _linearised(baseline)
    by_seed = sides[0].mean(1) - sides[1].mean(1)
    seeds, mean = len(by_seed), float(by_seed.mean())
    if not math.isfinite(mean) or (seeds == 1 and not (same_model and min(side.shape[1] for side in sides) > 1)):
        return PairedDifference(mean, math.nan, math.nan, math.nan)
    between_seeds = by_seed.var(ddof=1) if seeds > 1 else 0.0
    is_binary = all(np.isin(sums, (0, 1)).all() for sums in (baseline, arm))
    parts = [_QuestionNoise.of(x, is_binary=is_binary) for x in ([sides[0] - sides[1]] if same_questions else sides)]

    def margin(count: np.ndarray, *levels: float) -> np.ndarray:
        def squared(variance: np.ndarray | float, degrees: np.ndarray | int) -> np.ndarray | float:
            return variance * sum(stdtrit(np.maximum(1, degrees), level) for level in levels) ** 2

        # A few seeds may agree by chance, but cannot truly vary less than their answers make them.
        least = sum(squared(x.residual / (count * x.questions), (count - 1) * (x.questions - 1)) for x in parts)
        of_seeds = np.maximum(squared(between_seeds / count, count - 1), least)
        return np.sqrt(of_seeds + sum(squared(x.shared, x.questions - 1) for x in parts))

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
