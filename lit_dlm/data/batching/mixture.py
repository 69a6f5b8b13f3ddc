"""Several sources in one stream, each with its share of the tokens."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np
import torch

from lit_dlm.data.batching.order import Order
from lit_dlm.data.readers.inputs import WeightedSource
from lit_dlm.seeds import seeded_generator


def token_shares(entries: Sequence[WeightedSource]) -> list[Fraction]:
    # As they are written, so that 0.7 and 0.3 are the same mixture as 7 and 3.
    weights = [Fraction(str(entry.weight or 1)) for entry in entries]
    return [weight / sum(weights) for weight in weights]


class Mixture:
    """Says which examples a step has. They are numbered through the sources, in the order of the list."""

    def __init__(self, shares: Sequence[Fraction], examples: Sequence[int], tokens: Sequence[int], seed: int) -> None:
        # A source of short examples needs more of them for the same share of the tokens.
        rates = [share * count / size for share, count, size in zip(shares, examples, tokens, strict=True)]
        self.tokens_per_example = 1 / sum(rates, Fraction())
        self.example_shares = [rate * self.tokens_per_example for rate in rates]
        self._shares_of_rest = [rate / sum(rates[index:]) for index, rate in enumerate(rates)]
        self._firsts = [0, *accumulate(examples)][:-1]
        self._orders = [Order(count, seed, f"order{index or ''}") for index, count in enumerate(examples)]
        self._seed = seed

    def step(self, step: int, batch_size: int) -> np.ndarray:
        before, after = self._drawn(step * batch_size), self._drawn((step + 1) * batch_size)
        spans = zip(self._firsts, self._orders, before, after, strict=True)
        chosen = np.concatenate([first + order.between(start, stop) for first, order, start, stop in spans])
        if len(self._orders) == 1:
            return chosen
        # Otherwise some ranks would always get the source with the longest examples.
        return chosen[torch.randperm(batch_size, generator=seeded_generator(self._seed, "mix", step)).numpy()]

    def _drawn(self, total: int) -> list[int]:
        """How many of the stream's first examples each source gives. No count ever falls as the total grows."""
        counts = []
        for share in self._shares_of_rest:
            counts.append(math.floor(total * share + Fraction(1, 2)))
            total -= counts[-1]
        return counts
