"""Which positions of a block are masked, and what each one's loss weighs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lit_dlm.errors import require
from lit_dlm.methods.block_dlm.blocks import MaskedBlocks

MIN_NOISE = 0.001
#: From which positions are masked [M, W] to the probability [n] of the model's best token at each.
Confidence = Callable[[Tensor], Tensor]


class Masks(NamedTuple):
    masked: Tensor  # [M, W] bool
    weight: Tensor  # [M] of the cross-entropy at each of a block's masked positions


@dataclass(frozen=True)
class Masking(ABC):
    """A rule for which positions to mask, once their number is known."""

    @abstractmethod
    def priority(self, t: Tensor, place: Tensor, gumbel: Tensor) -> Tensor:
        """[M, W], highest masked first, from noise levels t [M, 1], places i / B [M, W] and Gumbel noise [M, W]."""

    def noise_for(self, gumbel: Tensor, scored: Tensor, confidence: Confidence) -> Tensor:
        """What `priority` gets as its noise. A rule that depends on the model asks it here."""
        return gumbel


@dataclass(frozen=True)
class UniformMasking(Masking):
    """All sets of positions of one size are equally likely."""

    def priority(self, t: Tensor, place: Tensor, gumbel: Tensor) -> Tensor:
        return gumbel


@dataclass(frozen=True)
class TiltedMasking(Masking):
    """At low noise, later positions are masked more often, as they stay masked longer in decoding.

    Position i has the weight exp(β (1 − t) i), with β = ln 2 / (λ B).

    Args:
        half_life: The paper's λ: at t = 0 the weight doubles over this share of a block.
    """

    half_life: float = 0.1

    def __post_init__(self) -> None:
        require(self.half_life > 0, f"masking.half_life must be positive, not {self.half_life}.")

    def priority(self, t: Tensor, place: Tensor, gumbel: Tensor) -> Tensor:
        return math.log(2) / self.half_life * (1 - t) * place + gumbel


@dataclass(frozen=True)
class RightmostMasking(Masking):
    """Always the last positions: the limit of λ → 0."""

    def priority(self, t: Tensor, place: Tensor, gumbel: Tensor) -> Tensor:
        return place


@dataclass(frozen=True)
class DecodeOrderMasking(Masking):
    """The positions that the model would fill in last, so that it trains on what decoding meets (arXiv 2601.07568).

    Args:
        passes: Without gradients, in each step, to find that order. Each fills in an equal share of a block.
    """

    passes: int = 2

    def __post_init__(self) -> None:
        require(self.passes >= 1, f"masking.passes must be at least 1, not {self.passes}.")

    def priority(self, t: Tensor, place: Tensor, gumbel: Tensor) -> Tensor:
        return gumbel  # which `noise_for` has replaced

    def noise_for(self, gumbel: Tensor, scored: Tensor, confidence: Confidence) -> Tensor:
        """Each position's turn, when the most confident are filled in first, with their true tokens."""
        masked, turn, count = scored, torch.zeros_like(gumbel), scored.sum(-1, keepdim=True)
        for step in range(1, self.passes + 1):
            sureness = torch.full_like(gumbel, 2).masked_fill(~scored, -1).masked_scatter(masked, confidence(masked))
            rank = sureness.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
            turn = torch.where(masked, rank, turn)
            masked = masked & (rank * self.passes >= count * step)
        return turn


def training_masks(masking: Masking, blocks: MaskedBlocks, t: Tensor, gumbel: Tensor) -> Masks:
    """k = round(t n) of each block's n scored positions, with weight 1 / t. t is [M], gumbel [M, W]."""
    width = gumbel.shape[1]
    place = torch.arange(width, dtype=gumbel.dtype) / blocks.size[:, None]
    priority = masking.priority(t[:, None], place, gumbel)
    return Masks(_top(priority, blocks.scored(width), (t * blocks.scored_count).round()), 1 / t)


def bound_masks(blocks: MaskedBlocks, uniform: Tensor, gumbel: Tensor) -> Masks:
    """The unbiased estimator of the bound: k uniform on 1 … n, any k positions, with weight n / k."""
    count = blocks.scored_count
    k = (uniform * count).floor() + 1
    return Masks(_top(gumbel, blocks.scored(gumbel.shape[1]), k), count / k)


def all_masks(scored: Tensor) -> Masks:
    """What `bound_masks` averages over, for one block's `scored` [W]: each set, with weight 1 / (k C(n, k))."""
    count = int(scored.sum())
    members = (torch.arange(1, 2**count)[:, None] >> torch.arange(count) & 1).bool()
    masked = torch.zeros(len(members), len(scored), dtype=torch.bool)
    masked[:, scored] = members
    weight = [1 / (k * math.comb(count, k)) for k in members.sum(-1).tolist()]
    return Masks(masked, torch.tensor(weight, dtype=torch.float64))


def _top(priority: Tensor, allowed: Tensor, k: Tensor) -> Tensor:
    order = priority.masked_fill(~allowed, -torch.inf).argsort(dim=-1, descending=True)
    return (order.argsort(dim=-1) < k[:, None]) & allowed


def gumbel_noise(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    uniform = torch.rand(shape, generator=generator, dtype=torch.float64)
    return -(-uniform.clamp(min=torch.finfo(torch.float64).tiny).log()).log()
