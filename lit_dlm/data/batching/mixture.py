"""Several sources in one stream, each with its share of the tokens."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from lit_dlm.data.batching.order import Order
from lit_dlm.data.chat.messages import preview
from lit_dlm.data.readers.options import ReadOptions
from lit_dlm.errors import require
from lit_dlm.seeds import seeded_generator


@dataclass(frozen=True)
class WeightedSource:
    """One source of a mixture.

    Args:
        source: A file, folder or pattern, `hub:repo[:config]:split`, or a built-in task.
        weight: Its share of the training tokens, relative to the sum of the weights.
        text_field: Read only this field of each row, as plain text.
        fields: In place of `data.fields`, for this source. {} for no mapping.
        encoding: In place of `data.encoding`, for this source.
    """

    source: str
    weight: float | None = None
    text_field: str | None = None
    fields: dict[str, str] | None = None
    encoding: str | None = None

    def options(self, default: ReadOptions = ReadOptions()) -> ReadOptions:
        own = self.fields is not None or self.text_field is not None
        return ReadOptions(self.fields if own else default.fields, self.encoding or default.encoding, self.text_field)


def weighted_sources(train: Any) -> list[WeightedSource]:
    """`data.train` in any of its forms, checked."""
    if not isinstance(train, list | tuple):
        return [] if train is None else [WeightedSource(str(train))]
    require(train, "data.train is an empty list; give it at least one source")
    entries = [_entry(item) for item in train]
    for entry in entries:
        weight = 1 if entry.weight is None and len(entries) == 1 else entry.weight
        require(
            isinstance(weight, int | float) and 0 < weight < math.inf,
            f"data.train: the weight of {entry.source} must be a positive number, not {preview(entry.weight)}",
        )
        twins = [other for other in entries if (other.source, other.options()) == (entry.source, entry.options())]
        require(len(twins) == 1, f"data.train lists {entry.source} twice; list it once, with the sum of the weights")
    return entries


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


def _entry(item: Any) -> WeightedSource:
    if isinstance(item, WeightedSource):
        return item
    fields = item if isinstance(item, Mapping) else getattr(item, "__dict__", {})  # a parser's namespace
    require(
        isinstance(fields.get("source"), str) and set(fields) <= WeightedSource.__dataclass_fields__.keys(),
        f"data.train: an entry has `source`, `weight` and perhaps `text_field`, `fields` or `encoding`, "
        f"unlike {preview(item)}",
    )
    return WeightedSource(**fields)
