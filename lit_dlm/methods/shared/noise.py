"""Random draws that the diffusion methods share."""

import torch
from torch import Tensor


def stratified_uniform(count: int, generator: torch.Generator) -> Tensor:
    """One draw from each of `count` equal parts of [0, 1), in shuffled order, so that none is tied to a place."""
    jitter = torch.rand(count, generator=generator, dtype=torch.float64)
    return (torch.randperm(count, generator=generator) + jitter) / count
