"""The negative evidence lower bound, in nats per token: prior + reconstruction + diffusion."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_dlm.methods.sigma.schedule import Levels


class Terms(NamedTuple):
    """For each of M noisy blocks, sums over its scored tokens. At t = 0 the cross-entropy is the reconstruction."""

    cross_entropy: Tensor  # [M]
    diffusion: Tensor  # [M]
    levels: Levels


def prior_term(gamma_1: Tensor, latent_size: int) -> Tensor:
    """KL(q(z₁ | x) ‖ N(0, I)) = ½ [α₁² + d (σ₁² − 1 − log σ₁²)], the same for every token."""
    signal = (-gamma_1).sigmoid()
    return (signal + latent_size * (F.softplus(-gamma_1) - signal)) / 2


def diffusion_term(levels: Levels, squared_error: Tensor) -> Tensor:
    """½ γ′ e^(−γ) ‖ê − e_x‖²"""
    return levels.slope * torch.exp(-levels.gamma) * squared_error / 2


def route_gradients(levels: Levels, diffusion: Tensor, weight: Tensor) -> None:
    """Make one backward pass serve two objectives. Call it after the forward pass.

    The mean of the bound does not depend on f, so f descends the second moment: ∇D² = 2 D ∇D, for each block's
    diffusion term D per token. All that reaches the schedule from a block is also scaled by its `weight`.
    """
    for tensors, scale in (
        ((levels.gamma, levels.slope), weight),
        ((levels.shape, levels.shape_slope), 2 * diffusion.detach()),
    ):
        for tensor in tensors:
            if tensor.requires_grad:
                tensor.register_hook(scale.mul)
