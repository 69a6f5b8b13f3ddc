"""Batches for training and validation.

No loader is a `DataLoader`, so Lightning has nowhere to inject a sampler: each rank finds its own share.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from lit_dlm.data.batching.batch import Batch
from lit_dlm.data.batching.examples import Examples
from lit_dlm.data.batching.mixture import Mixture
from lit_dlm.data.batching.shares import share_edges
from lit_dlm.seeds import derive_seed

VALIDATION_GROUP = 256


@dataclass(frozen=True)
class Sharing:
    """How the examples of an optimiser step are divided."""

    batch_size: int
    rank: int = 0
    world_size: int = 1
    accumulation: int = 1

    @property
    def largest_share(self) -> int:
        return math.ceil(self.batch_size / (self.world_size * self.accumulation))

    def batches(self, examples: Examples, chosen: np.ndarray, seed: int, per_rank: int) -> list[Batch]:
        """Cut the chosen examples into `per_rank` consecutive shares a rank, by tokens, and return this rank's."""
        whole, offsets = examples.gather(chosen)
        lengths = np.diff(np.r_[0, whole.lengths.numpy().cumsum()][offsets])
        own = slice(self.rank * per_rank, (self.rank + 1) * per_rank + 1)
        edges = [offsets[edge] for edge in share_edges(lengths, self.world_size * per_rank)[own]]
        return [Batch(whole, range(start, stop), seed) for start, stop in itertools.pairwise(edges)]


@dataclass
class TrainingSteps:
    """This rank's batches of any optimiser step, as a function of the seed and the step alone."""

    examples: Examples
    mixture: Mixture
    sharing: Sharing
    seed: int
    period: int | None = None  # for `overfit_batches`: the examples repeat after so many steps, and the noise does not

    def __getitem__(self, step: int) -> list[Batch]:
        chosen = self.mixture.step(step % self.period if self.period else step, self.sharing.batch_size)
        seed = derive_seed(self.seed, "train", step)
        return self.sharing.batches(self.examples, chosen, seed, self.sharing.accumulation)


@dataclass
class TrainingLoader:
    """An endless stream that starts at the step that `first_step` gives when iteration begins."""

    steps: TrainingSteps
    first_step: Callable[[], int]
    num_workers: int

    def __iter__(self) -> Iterator[Batch]:
        start = self.first_step()
        batches = itertools.chain.from_iterable(self._fetched(start))
        yield next(batches)
        # Lightning asks for a second batch before it trains on the first, so no step has been taken yet.
        if self.first_step() != start:
            raise RuntimeError(
                "Training data was fetched before the checkpoint was restored, so it starts at the wrong "
                "step. Do not read trainer.estimated_stepping_batches in configure_optimizers."
            )
        yield from batches

    def _fetched(self, start: int) -> Iterator[list[Batch]]:
        """By threads. Their work is mostly waiting for files, and a signal to the job cannot end them."""
        if not self.num_workers:
            yield from map(self.steps.__getitem__, itertools.count(start))
        with ThreadPoolExecutor(self.num_workers) as pool:
            ahead = deque[Future[list[Batch]]]()
            for step in itertools.count(start):
                ahead.append(pool.submit(self.steps.__getitem__, step))
                if len(ahead) > self.num_workers:
                    yield ahead.popleft().result()


@dataclass
class ValidationLoader:
    """Every example once across the ranks, in groups whose noise is the same in every run."""

    examples: Examples
    sharing: Sharing

    def __len__(self) -> int:
        return sum(self._shares_per_rank(group) for group in self._groups())

    def __iter__(self) -> Iterator[Batch]:
        for index, group in enumerate(self._groups()):
            seed = derive_seed("val", index)
            yield from self.sharing.batches(self.examples, group, seed, self._shares_per_rank(group))

    def _groups(self) -> list[np.ndarray]:
        count = len(self.examples)
        return np.split(np.arange(count), range(VALIDATION_GROUP, count, VALIDATION_GROUP))

    def _shares_per_rank(self, group: np.ndarray) -> int:
        return math.ceil(len(group) / (self.sharing.largest_share * self.sharing.world_size))


@dataclass
class InOrder:
    """All the items, on every rank."""

    items: Sequence[Any]

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)
