"""Choosing each round's nodes, and whether to run the drafter for it, from their chances and from measured times."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate, zip_longest
from statistics import fmean, median, median_low

from lit_dlm.methods.dlite.decoding.prompt_match import Scores

SIZES = (0, 1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63, 127)  # with the anchor, as passes are padded
SAMPLES, LEAST_SAMPLES = 15, 3
PROBE_EVERY = 64  # rounds
DRAFT_EVERY = 16  # rounds, while the drafter does not pay
MEMORY = 0.98
MATCH_GRADES = 4
Chances = Sequence[Sequence[float]]  # for each row, those of its nodes, in the order in which they join its tree


class RoundCosts:
    """What a round of each size costs, in rounds without drafts.

    Times drift with the context and the machine's load, so a round is compared only with a smaller one just before it.
    That one must not have followed a larger, which can leave a processor slower.
    """

    def __init__(self, count: int) -> None:
        #: Of the sizes that have been measured, which are the smallest.
        self.known = [1.0]
        #: The size that the next round can be compared with, if any.
        self.reference: int | None = None
        self._last, self._seconds = 0, 0.0
        self._ratios = [deque[tuple[int, float]](maxlen=SAMPLES) for _ in range(count)]  # to a smaller size

    def observe(self, index: int, seconds: float, *, follows: bool) -> None:
        if follows and self.reference is not None and self.reference < index:
            self._ratios[index].append((self.reference, seconds / self._seconds))
            self._estimate()
        self.reference, self._last, self._seconds = index if index >= self._last else None, index, seconds

    def _estimate(self) -> None:
        self.known = [1.0]
        for ratios in self._ratios[1:]:
            if len(ratios) < LEAST_SAMPLES:
                break
            self.known.append(max(self.known[-1], median(self.known[other] * ratio for other, ratio in ratios)))


class AdaptiveSize:
    """Verifies as many of a round's likeliest nodes as give the most tokens a second (after arXiv 2607.05147).

    A round's value is its expected tokens, less those that rounds of late have made in the same time.
    """

    def __init__(self, most: int) -> None:
        self._sizes = [*(size for size in SIZES if size < most), most]
        self._costs = defaultdict[int, RoundCosts](lambda: RoundCosts(len(self._sizes)))  # by the rows' magnitude
        self._tokens = self._spent = 1.0  # of late, for one row
        self._right = self._promised = 4.0  # of the drafter's best first tokens
        self._draft_costs = deque([0.0], maxlen=SAMPLES)
        #: By the grade of a round's matches: what the drafter has added to its value, and the rounds so far.
        self._added, self._rounds = defaultdict[int, float](lambda: 1.0), Counter[int]()
        self._rows = self._index = self._grade = 0

    def runs_drafter(self, match_chance: float) -> bool:
        """Begins a round whose matches' first tokens have this mean chance."""
        self._grade = int(MATCH_GRADES * match_chance)
        self._rounds[self._grade] += 1
        return self._added[self._grade] > self._rate * median_low(self._draft_costs) or not (
            self._rounds[self._grade] % DRAFT_EVERY
        )

    def trusted(self, drafted: Scores) -> Scores:
        """On unfamiliar text, and in sampling, a drafter is right less often than it says."""
        discount = math.log(min(1, self._right / self._promised))
        return {path: score + len(path) * discount for path, score in drafted.items()}

    def choose(self, chances: Chances, without_drafter: Chances | None) -> int:
        """The most nodes that a row gets. It is the same for all, as a pass is padded to its widest row."""
        costs, (value, index) = self._costs[len(chances).bit_length()], self._best(chances)
        if without_drafter is not None:
            added = value - self._best(without_drafter)[0]
            self._added[self._grade] += (added - self._added[self._grade]) / 16
        if index >= (unknown := len(costs.known)):  # It has to take turns with a smaller size to be measured.
            index = unknown - (costs.reference is None or costs.reference >= unknown)
        elif self._rounds.total() % PROBE_EVERY < 2:
            neighbour = index + (1 if self._rounds.total() // PROBE_EVERY % 2 else -1)
            index = max(0, min(neighbour, len(self._sizes) - 1))
        # With too few nodes on offer, it is a round of a smaller size.
        self._index = min(index, bisect_left(self._sizes, max(map(len, chances))))
        return self._sizes[self._index]

    def observe(self, drafted: Sequence[Scores], tokens: Sequence[list[int]], drafting: float, rest: float) -> None:
        """Ends the round: each row's paths from the drafter and its new tokens, and the seconds of the two parts."""
        costs = self._costs[len(tokens).bit_length()]
        costs.observe(self._index, rest, follows=len(tokens) == self._rows)
        self._rows, cost = len(tokens), costs.known[min(self._index, len(costs.known) - 1)]
        if any(drafted):
            self._draft_costs.append(cost * drafting / rest)
            cost += median_low(self._draft_costs)
        self._tokens = MEMORY * self._tokens + sum(map(len, tokens)) / len(tokens)
        self._spent = MEMORY * self._spent + cost
        for paths, own in zip(drafted, tokens, strict=True):
            if paths:
                best, score = next(iter(paths.items()))
                self._right = MEMORY * self._right + (best[0] == own[0]) + 0.01
                self._promised = MEMORY * self._promised + math.exp(score) + 0.01

    @property
    def _rate(self) -> float:
        return self._tokens / self._spent

    def _best(self, chances: Chances) -> tuple[float, int]:
        """Sizes that have not been measured count as no dearer than the last that has, so that they get tried."""
        known = self._costs[len(chances).bit_length()].known
        gains = list(accumulate(map(fmean, zip_longest(*chances, fillvalue=0.0)), initial=0.0))
        values = [
            gains[min(size, len(gains) - 1)] - self._rate * known[min(index, len(known) - 1)]
            for index, size in enumerate(self._sizes)
        ]
        return max(values), values.index(max(values))
