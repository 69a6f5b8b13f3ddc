"""Two affine changes to an estimate of the clean embedding. They commute."""

from torch import Tensor


def guide(conditional: Tensor, other: Tensor, weight: float) -> Tensor:
    """e_u + w (e_c − e_u)"""
    return other + weight * (conditional - other)


def sharpen(estimate: Tensor, y: Tensor, temperature: float) -> Tensor:
    """y + (e − y) / τ, which divides the score by τ."""
    return y + (estimate - y) / temperature
