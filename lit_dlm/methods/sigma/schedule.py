"""The learned noise schedule γ(t) = γ₀ + (γ₁ − γ₀) f(t), with α² = sigmoid(−γ) and σ² = sigmoid(γ)."""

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
    """f rises from 0 to 1: it is G(t) = Σ c tanh(a (t − ½) + b), with positive a and c, rescaled."""

    def __init__(self, gamma_0: float, gamma_1: float) -> None:
        super().__init__()
        self.endpoints = nn.Parameter(torch.tensor([gamma_0, gamma_1], dtype=torch.float32))
        self.a = nn.Parameter(torch.empty(UNITS).uniform_(-1, 1))
        self.b = nn.Parameter(torch.empty(UNITS).uniform_(-1, 1))
        self.c = nn.Parameter(torch.zeros(UNITS))

    def forward(self, t: Tensor) -> Levels:
        device = self.endpoints.device
        a, b, c, (gamma_0, gamma_1) = (precise(x, device) for x in (self.a, self.b, self.c, self.endpoints))
        a, c = F.softplus(a), F.softplus(c)
        times = torch.cat([a.new_tensor([0, 1]), precise(t, device)])
        units = torch.tanh(a * (times[:, None] - 0.5) + b)
        g, g_slope = (c * units).sum(-1), (a * c * (1 - units**2)).sum(-1)
        shape, shape_slope = (g[2:] - g[0]) / (g[1] - g[0]), g_slope[2:] / (g[1] - g[0])
        return Levels(shape, shape_slope, gamma_0 + (gamma_1 - gamma_0) * shape, (gamma_1 - gamma_0) * shape_slope)

    @torch.no_grad()
    def grid(self, steps: int, *, learned: bool = False) -> Tensor:
        """[steps + 1] levels from γ₁ down to γ₀, evenly spaced in γ or, if `learned`, in t."""
        gamma_0, gamma_1 = precise(self.endpoints, self.endpoints.device)
        t = torch.linspace(1, 0, steps + 1, dtype=gamma_0.dtype, device=gamma_0.device)
        return self(t).gamma if learned else gamma_0 + (gamma_1 - gamma_0) * t
