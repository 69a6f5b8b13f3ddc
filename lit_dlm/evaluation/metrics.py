"""Metrics that are sums over sums, so that batches and ranks do not weigh in."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torchmetrics import Metric

#: A numerator and its denominator.
Fraction = tuple[Tensor | float, Tensor | float]
#: One example's fractions, by the name of their measure.
Sums = dict[str, tuple[float, float]]


def add_up(parts: Iterable[Mapping[str, Fraction]]) -> Sums:
    sums: Sums = {}
    for part in parts:
        for name, (above, below) in part.items():
            before = sums.get(name, (0.0, 0.0))
            sums[name] = before[0] + float(above), before[1] + float(below)
    return sums


class Ratio(Metric):
    """Σ numerators / Σ denominators."""

    sums: Tensor

    def __init__(self, device: torch.device, across_ranks: bool) -> None:
        super().__init__(sync_on_compute=across_ranks)
        self.add_state("sums", torch.zeros(2, dtype=torch.float64), dist_reduce_fx="sum")
        self.to("cpu" if device.type == "mps" else device)  # MPS has no float64

    def update(self, numerator: Tensor | float, denominator: Tensor | float) -> None:
        self.sums += self.sums.new_tensor([float(numerator), float(denominator)])

    def compute(self) -> Tensor:
        return self.sums[0] / self.sums[1]


class Ratios:
    """Ratios by name. Across ranks, every rank must update the same names."""

    def __init__(self, device: torch.device = torch.device("cpu"), *, across_ranks: bool = False) -> None:
        self.device, self.across_ranks = device, across_ranks
        self.ratios: dict[str, Ratio] = {}

    def update(self, fractions: Mapping[str, Fraction]) -> None:
        for name, fraction in fractions.items():
            if name not in self.ratios:
                self.ratios[name] = Ratio(self.device, self.across_ranks)
            self.ratios[name].update(*fraction)

    def compute(self) -> dict[str, float]:
        return {name: float(ratio.compute()) for name, ratio in self.ratios.items()}


def perplexity(nats: float) -> float:
    """exp(nats), which unlike `math.exp` gives infinity for a model that has diverged."""
    return float(torch.tensor(nats, dtype=torch.float64).exp())
