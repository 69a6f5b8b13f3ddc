"""Random draws that the diffusion methods share."""

import torch
from torch import Tensor

from lit_dlm.data.batching.batch import Batch


def stratified_uniform(count: int, generator: torch.Generator) -> Tensor:
    """One draw from each of `count` equal parts of [0, 1), in shuffled order, so that none is tied to a place."""
    jitter = torch.rand(count, generator=generator, dtype=torch.float64)
    return (torch.randperm(count, generator=generator) + jitter) / count


def gumbel(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    uniform = torch.rand(shape, generator=generator, dtype=torch.float64)
    return -(-uniform.clamp(min=torch.finfo(torch.float64).tiny).log()).log()


def normal_by_document(batch: Batch, document: Tensor, shape: tuple[int, ...], purpose: str) -> Tensor:
    """[len(document), *shape], for `document` in rising order. A share need not draw the other shares' noise."""
    owners, counts = document.unique_consecutive(return_counts=True)
    draws = [
        torch.randn(count, *shape, generator=batch.generator(purpose, owner))
        for owner, count in zip(owners.tolist(), counts.tolist(), strict=True)
    ]
    return torch.cat(draws) if draws else torch.empty(0, *shape)
