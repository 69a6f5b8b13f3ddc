"""One step down from γ_t to γ_s, in y = z/α, where the noise has the size ρ = exp(γ/2).

With h = (γ_t − γ_s)/2 and r = exp(−h) = ρ_s/ρ_t.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

Noise = Callable[[], Tensor]  # standard normal, in the shape of y


class Point(NamedTuple):
    gamma: float
    y: Tensor
    e: Tensor  # the estimate of the clean embedding there


@dataclass(frozen=True)
class Solver(ABC):
    """A rule for the next y."""

    @abstractmethod
    def step(self, here: Point, gamma: float, before: Point | None, noise: Noise) -> Tensor:
        """y at `gamma`. `before` is the block's previous point, if it has one."""

    def stride(self, h: float) -> float:
        """The share of the way from y to e that a step goes. A score temperature below it carries y past e."""
        return 1 - math.exp(-h)


@dataclass(frozen=True)
class DDIM(Solver):
    """y_s = r y + (1 − r) e"""

    def step(self, here: Point, gamma: float, before: Point | None, noise: Noise) -> Tensor:
        return ddim(here, gamma)


@dataclass(frozen=True)
class DDPM(Solver):
    """y_s = (1 − κ) y + κ e + ρ_s √κ ξ, with κ = 1 − r²"""

    def step(self, here: Point, gamma: float, before: Point | None, noise: Noise) -> Tensor:
        kappa = self.stride((here.gamma - gamma) / 2)
        return (1 - kappa) * here.y + kappa * here.e + math.exp(gamma / 2) * math.sqrt(kappa) * noise()

    def stride(self, h: float) -> float:
        return 1 - math.exp(-2 * h)


@dataclass(frozen=True)
class DPMSolver(Solver):
    """DPM++(2M): DDIM with e + h / (2 h_prev) (e − e_prev)"""

    def step(self, here: Point, gamma: float, before: Point | None, noise: Noise) -> Tensor:
        if before is None:
            return ddim(here, gamma)
        ratio = (here.gamma - gamma) / (before.gamma - here.gamma)
        return ddim(here._replace(e=here.e + ratio / 2 * (here.e - before.e)), gamma)


@dataclass(frozen=True)
class DEIS(Solver):
    """ρAB1-DEIS: y_s = y + D [ε + D (ε − ε_prev) / (2 (ρ_t − ρ_prev))], with ε = (y − e)/ρ_t and D = ρ_s − ρ_t"""

    def step(self, here: Point, gamma: float, before: Point | None, noise: Noise) -> Tensor:
        if before is None:
            return ddim(here, gamma)
        rho_before, rho, rho_next = (math.exp(level / 2) for level in (before.gamma, here.gamma, gamma))
        epsilon, epsilon_before = (here.y - here.e) / rho, (before.y - before.e) / rho_before
        distance = rho_next - rho
        return here.y + distance * (epsilon + distance * (epsilon - epsilon_before) / (2 * (rho - rho_before)))


@dataclass(frozen=True)
class Renoise(Solver):
    """y_s = e + ρ_s ξ, for models that were distilled to land on a sample in every step."""

    def step(self, here: Point, gamma: float, before: Point | None, noise: Noise) -> Tensor:
        return here.e + math.exp(gamma / 2) * noise()

    def stride(self, h: float) -> float:
        return 1.0


def ddim(here: Point, gamma: float) -> Tensor:
    r = math.exp((gamma - here.gamma) / 2)
    return r * here.y + (1 - r) * here.e
