"""How embeddings [V, d] spread over their dimensions, when each counts as often as its `use` [V]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_dlm.seeds import seeded_generator

RANDOM_DRAWS = 32


def principal_components(table: Tensor, use: Tensor) -> tuple[Tensor, Tensor]:
    """Their shares of the variance [d], largest first, and their directions as columns [d, d]."""
    covariance = torch.atleast_2d(table.double().T.cov(correction=0, fweights=use))
    variances, directions = torch.linalg.eigh(covariance)
    return (variances / variances.sum()).flip(0), directions.flip(1)


def variance_shares_if_random(use: Tensor, size: int) -> Tensor:
    """The mean shares for points that are uniform on the sphere. Few or unevenly used ones fill fewer dimensions."""
    generator, use = seeded_generator("scattered"), use[use > 0]
    draws = (F.normalize(torch.randn(len(use), size, generator=generator), dim=-1) for _ in range(RANDOM_DRAWS))
    return torch.stack([principal_components(points, use)[0] for points in draws]).mean(0)
