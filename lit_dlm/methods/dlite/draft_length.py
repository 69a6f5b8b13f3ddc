"""Choosing how many tokens to draft, from what rounds have cost and how their drafts have fared."""

from itertools import accumulate
from operator import mul

MEMORY = 0.97  # per observation of acceptance
PROBE_EVERY = 16  # rounds
COST_SAMPLES = 5


class AdaptiveLength:
    """Picks the k with the most expected tokens per second: (1 + Σ_{i ≤ k} Π_{j ≤ i} a_j) / seconds(k)."""

    def __init__(self, longest: int) -> None:
        self.longest = longest
        # By position: how often it was reached with all before it accepted, and how often it was accepted too.
        self._reached, self._accepted = [2.0] * longest, [1.0] * longest
        self._seconds: dict[tuple[int, int], list[float]] = {}  # the latest, by rows and k
        self._rounds = 0

    def choose(self, rows: int) -> int:
        rates = (accepted / reached for accepted, reached in zip(self._accepted, self._reached, strict=True))
        tokens = list(accumulate(accumulate(rates, mul), initial=1.0))
        # A length that has not been tried counts as costing what the next shorter one does, and so gets its turn.
        seconds, known = [], 1e-9
        for length in range(self.longest + 1):
            # The least of the latest, because other work on the machine only ever adds time.
            known = min(self._seconds.get((rows, length), [known]))
            seconds.append(known)
        if (rows, 0) not in self._seconds:
            return 0
        best = max(range(self.longest + 1), key=lambda length: tokens[length] / seconds[length])
        self._rounds += 1
        if self._rounds % PROBE_EVERY:
            return best
        # Costs drift with the context, and acceptance with the text. A neighbour, or no draft, is tried now and then.
        probes = [min(best + 1, self.longest), max(best - 1, 0), min(best + 1, self.longest), 0]
        return probes[self._rounds // PROBE_EVERY % len(probes)] if best else 1

    def observe(self, rows: int, length: int, accepted: list[int], seconds: float) -> None:
        """A round of `rows` in which some each drafted `length` tokens, and had so many of them accepted."""
        latest = self._seconds.setdefault((rows, length), [])
        latest[:] = [*latest, seconds][-COST_SAMPLES:]
        for count in accepted:
            for position in range(min(count + 1, length)):
                self._reached[position] = MEMORY * self._reached[position] + 1
                self._accepted[position] = MEMORY * self._accepted[position] + (position < count)
