"""Choosing how many tokens to draft, from what rounds have cost and how their drafts have fared."""

from itertools import accumulate
from operator import mul, truediv
from statistics import median_low

MEMORY = 0.97  # per observation of acceptance
PROBE_EVERY = 16  # rounds
PROBE_IDLE_EVERY = 48  # while no draft pays, when every probe is a loss
COST_SAMPLES = 5
LEAST_GAIN = 1.15  # of drafting over not drafting. A smaller one is as likely to be noise


class AdaptiveLength:
    """Picks the k with the most expected tokens per second: (1 + Σ_{i ≤ k} Π_{j ≤ i} a_j) / seconds(k)."""

    def __init__(self, longest: int) -> None:
        self.longest = longest
        # By position: how often it was reached with all before it accepted, and how often it was accepted too.
        self._reached, self._accepted = [2.0] * longest, [1.0] * longest
        self._seconds: list[dict[int, list[float]]] = [{} for _ in range(longest + 1)]  # the latest, by k and rows
        self._rounds = 0

    def choose(self, rows: int) -> int:
        tokens = list(accumulate(accumulate(map(truediv, self._accepted, self._reached), mul), initial=1.0))
        seconds, known = [], 1e-9
        for length in range(self.longest + 1):
            # A longer draft never costs less: if it seems to, it was timed at a shorter context.
            known = max(known, self._cost(rows, length))
            seconds.append(known)
        if len(self._seconds[0].get(rows, ())) < 2:  # the first may have included setting up
            return 0
        drafting = max(range(1, self.longest + 1), key=lambda length: tokens[length] / seconds[length])
        best = 0 if tokens[drafting] / seconds[drafting] < LEAST_GAIN / seconds[0] else drafting
        self._rounds += 1
        if self._rounds % (PROBE_EVERY if best else PROBE_IDLE_EVERY):
            return best
        # Costs drift with the context, and acceptance with the text. A neighbour, or no draft, is tried now and then.
        probes = [min(best + 1, self.longest), max(best - 1, 0), min(best + 1, self.longest), 0]
        return probes[self._rounds // PROBE_EVERY % len(probes)] if best else 1

    def observe(self, rows: int, length: int, accepted: list[int], seconds: float) -> None:
        """A round of `rows` in which some each drafted `length` tokens, and had so many of them accepted."""
        latest = self._seconds[length].setdefault(rows, [])
        latest[:] = [*latest, seconds][-COST_SAMPLES:]
        for count in accepted:
            for position in range(min(count + 1, length)):
                self._reached[position] = MEMORY * self._reached[position] + 1
                self._accepted[position] = MEMORY * self._accepted[position] + (position < count)

    def _cost(self, rows: int, length: int) -> float:
        """Seconds for a round. For an untried one, the least that it can take, so that it gets its turn."""
        timed = self._seconds[length]
        if rows in timed:
            return median_low(timed[rows])
        # Fewer rows cost no more in all, and more rows no more each.
        return max((min(times) * min(1, rows / count) for count, times in timed.items()), default=0)
