"""Contenders that take turns, and what comes of it."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

#: Does the work once. It may return its own figure, or leave the timing to `take_turns`.
Contender = Callable[[], float | None]


@dataclass
class Comparison:
    """Samples of a cost, ours and a peer's, taken in pairs."""

    work: str
    peer: str
    unit: str
    ours: list[float]
    theirs: list[float]
    at_least: float | None = None  # a target for theirs / ours
    at_most: float | None = None  # or for ours / theirs, which is then the ratio shown
    note: str = ""

    @property
    def ratios(self) -> list[float]:
        return [a / b if self.at_most else b / a for a, b in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def met(self) -> bool | None:
        if self.at_most:
            return self.ratio <= self.at_most
        return None if self.at_least is None else self.ratio >= self.at_least


def now() -> float:
    """Milliseconds, once the device has caught up."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return 1000 * time.perf_counter()


def take_turns(rounds: int, contenders: Mapping[str, Contender], *, warm_up: int = 1) -> dict[str, list[float]]:
    """Each contender's figure in each round, by default its milliseconds. Turns make them meet the same noise."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, contender in contenders.items():
            started = now()
            figure = contender()
            samples[name].append(now() - started if figure is None else figure)
    return {name: figures[warm_up:] for name, figures in samples.items()}


def peak_megabytes(work: Callable[[], Any]) -> float:
    """The most that CPU tensors made by `work` take at one time."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 1e6
