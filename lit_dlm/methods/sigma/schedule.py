"""The learned noise schedule γ(t) = γ₀ + (γ₁ − γ₀) f(t), with α² = sigmoid(−γ) and σ² = sigmoid(γ)."""

from abc import abstractmethod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_dlm.backbone.transfer import upload

UNITS = 1024


def precise(tensor: Tensor, device: torch.device) -> Tensor:
    """In float64 on the device, or in fp32 if it has no float64."""
    return upload(tensor.to(torch.float32 if device.type == "mps" else torch.float64), device)


def alpha(gamma: Tensor) -> Tensor:
    return (-gamma).sigmoid().sqrt()


def sigma(gamma: Tensor) -> Tensor:
    return gamma.sigmoid().sqrt()


class Levels(NamedTuple):
    """The schedule at M times."""

    shape: Tensor  # f
    shape_slope: Tensor  # f′
    gamma: Tensor
    slope: Tensor  # γ′


class Schedule(nn.Module):
    """The endpoints, and a shape f that rises from 0 to 1."""

    def __init__(self, gamma_0: float, gamma_1: float) -> None:
        super().__init__()
        self.endpoints = nn.Parameter(torch.tensor([gamma_0, gamma_1], dtype=torch.float32))

    @abstractmethod
    def shape_and_slope(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """f and f′, for a `precise` t."""

    def forward(self, t: Tensor) -> Levels:
        device = self.endpoints.device
        gamma_0, gamma_1 = precise(self.endpoints, device)
        shape, shape_slope = self.shape_and_slope(precise(t, device))
        return Levels(shape, shape_slope, gamma_0 + (gamma_1 - gamma_0) * shape, (gamma_1 - gamma_0) * shape_slope)

    @torch.no_grad()
    def grid(self, steps: int, *, learned: bool = False) -> Tensor:
        """[steps + 1] levels from γ₁ down to γ₀, evenly spaced in γ or, if `learned`, in t."""
        gamma_0, gamma_1 = precise(self.endpoints, self.endpoints.device)
        t = torch.linspace(1, 0, steps + 1, dtype=gamma_0.dtype, device=gamma_0.device)
        return self(t).gamma if learned else gamma_0 + (gamma_1 - gamma_0) * t


class TanhSchedule(Schedule):
    """f is G(t) = Σ c tanh(a (t − ½) + b), with positive a and c, rescaled."""

    def __init__(self, gamma_0: float, gamma_1: float) -> None:
        super().__init__(gamma_0, gamma_1)
        self.a = nn.Parameter(torch.empty(UNITS).uniform_(-1, 1))
        self.b = nn.Parameter(torch.empty(UNITS).uniform_(-1, 1))
        self.c = nn.Parameter(torch.zeros(UNITS))

    def shape_and_slope(self, t: Tensor) -> tuple[Tensor, Tensor]:
        a, b, c = (precise(x, t.device) for x in (self.a, self.b, self.c))
        a, c = F.softplus(a), F.softplus(c)
        times = torch.cat([a.new_zeros(1), a.new_ones(1), t])
        units = torch.tanh(a * (times[:, None] - 0.5) + b)
        g, g_slope = (c * units).sum(-1), (a * c * (1 - units**2)).sum(-1)
        return (g[2:] - g[0]) / (g[1] - g[0]), g_slope[2:] / (g[1] - g[0])


class BernsteinSchedule(Schedule):
    """f is the Bézier curve whose control points are 0 and the cumulative shares of the `increments`."""

    def __init__(self, gamma_0: float, gamma_1: float, degree: int) -> None:
        super().__init__(gamma_0, gamma_1)
        self.increments = nn.Parameter(torch.ones(degree))

    def shape_and_slope(self, t: Tensor) -> tuple[Tensor, Tensor]:
        increments, degree = precise(self.increments, t.device), len(self.increments)
        # Reflected, so that f rises wherever a step leaves them. Unlike `abs`, this lets one that is 0 grow.
        sizes = torch.where(increments < 0, -increments, increments)
        shares = sizes / sizes.sum()
        shape = (bernstein_basis(t, degree)[:, 1:] * shares.cumsum(0)).sum(-1)
        return shape, degree * (bernstein_basis(t, degree - 1) * shares).sum(-1)


def bernstein_basis(t: Tensor, n: int) -> Tensor:
    """[M, n + 1]: C(n, k) tᵏ (1 − t)ⁿ⁻ᵏ"""
    k, t = torch.arange(n + 1, dtype=t.dtype, device=t.device), t[:, None]
    factorials = (k + 1).lgamma()
    return (factorials[-1] - factorials - factorials.flip(0) + k.xlogy(t) + (n - k).xlogy(1 - t)).exp()
