"""How embeddings [V, d] spread over their dimensions, when each counts as often as its `use` [V]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_dlm.seeds import seeded_generator

RANDOM_DRAWS = 32


def variance_shares(table: Tensor, use: Tensor | None = None) -> Tensor:
    """[d] of the principal components, largest first."""
    covariance = torch.atleast_2d(table.double().T.cov(correction=0, fweights=use))
    variances = torch.linalg.eigvalsh(covariance).flip(0)
    return variances / variances.sum()


def variance_shares_if_random(use: Tensor, size: int) -> Tensor:
    """Their mean for points that are uniform on the sphere. Few or unevenly used ones fill fewer dimensions."""
    generator, use = seeded_generator("scattered"), use[use > 0]
    draws = (F.normalize(torch.randn(len(use), size, generator=generator), dim=-1) for _ in range(RANDOM_DRAWS))
    return torch.stack([variance_shares(points, use) for points in draws]).mean(0)
