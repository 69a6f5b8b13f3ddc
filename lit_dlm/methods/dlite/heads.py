"""From the K parallel states to logits, one position after another.

A head's `step` gives features, and `logits` turns those into scores over the draft vocabulary, so that training
can fuse the second part, as `products`, with its loss. `frozen` is the target's own head, cut to that vocabulary.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_dlm.backbone.linear import Linear
from lit_dlm.backbone.scaling.fused_loss import Product
from lit_dlm.errors import require
from lit_dlm.storage.settings import SAVED_IF_CHANGED

Confidence = Literal["none", "hidden", "hidden_and_token"]


class HeadSizes(NamedTuple):
    width: int
    target_width: int
    target_vocabulary: int
    draft_vocabulary: int


class HeadModule(nn.Module, ABC):
    def __init__(self, sizes: HeadSizes, rank: int) -> None:
        super().__init__()
        self.rank = rank
        #: How many features reach the vocabulary through a matrix of its own, and through the frozen one.
        self.logit_inputs = 0, sizes.target_width
        self.embedding = nn.Embedding(sizes.target_vocabulary, rank) if rank else None
        #: From the first of the features to the logit of the chance that the target accepts the draft.
        self.confidence: nn.Linear | None = None

    def embed(self, tokens: Tensor) -> Tensor:
        return tokens.new_empty(*tokens.shape, 0) if self.embedding is None else self.embedding(tokens)

    @abstractmethod
    def step(self, state: Tensor, hidden: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """The next state [A, r] and the features, from h_i [A, width] and the embedded token before it [A, r]."""

    def logits(self, features: Tensor, frozen: Tensor) -> Tensor:
        return F.linear(features.to(frozen.dtype), frozen).float()

    def products(self, features: Tensor, frozen: Tensor) -> list[Product]:
        """What `logits` adds up."""
        return [Product(features, frozen)]

    def forced(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """Features [A, K, F] after given tokens [A, K], as in training."""
        state, features = hidden.new_zeros(len(hidden), self.rank), []
        for column, embedded in zip(hidden.unbind(1), self.embed(previous).unbind(1), strict=True):
            state, found = self.step(state, column, embedded)
            features.append(found)
        return torch.stack(features, dim=1)


class _Recurrent(HeadModule):
    def __init__(self, sizes: HeadSizes, rank: int) -> None:
        super().__init__(sizes, rank)
        self.gates = Linear(2 * rank, 2 * rank)
        self.mix = Linear(rank + sizes.width, rank)

    def step(self, state: Tensor, hidden: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        gate, candidate = self.gates(torch.cat([state, previous], dim=-1)).float().chunk(2, dim=-1)
        state = torch.lerp(candidate.tanh(), state, gate.sigmoid())
        return state, self.mix(torch.cat([state, hidden], dim=-1))


class _Sequential(_Recurrent):
    def __init__(self, sizes: HeadSizes, rank: int) -> None:
        super().__init__(sizes, rank)
        self.out = Linear(rank, sizes.draft_vocabulary, bias=False)
        self.logit_inputs = rank, 0

    def logits(self, features: Tensor, frozen: Tensor) -> Tensor:
        return self.out(features).float()

    def products(self, features: Tensor, frozen: Tensor) -> list[Product]:
        return [Product(features, self.out.weight)]


class _Refining(_Recurrent):
    def __init__(self, sizes: HeadSizes, rank: int) -> None:
        super().__init__(sizes, rank)
        self.to_target = _to_target(sizes)
        self.up = Linear(rank, sizes.target_width, bias=False)

    def step(self, state: Tensor, hidden: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        state, mixed = super().step(state, hidden, previous)
        return state, self.to_target(hidden) + self.up(mixed)


class _Parallel(HeadModule):
    def __init__(self, sizes: HeadSizes, rank: int = 0) -> None:
        super().__init__(sizes, rank)
        self.to_target = _to_target(sizes)

    def step(self, state: Tensor, hidden: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        return state, self.to_target(hidden)


class _Markov(_Parallel):
    def __init__(self, sizes: HeadSizes, rank: int, confidence: Confidence) -> None:
        super().__init__(sizes, rank)
        self.bias = Linear(rank, sizes.draft_vocabulary, bias=False)
        self.logit_inputs = rank, sizes.target_width
        if confidence != "none":
            self.confidence = nn.Linear(sizes.target_width + rank * (confidence == "hidden_and_token"), 1)

    def step(self, state: Tensor, hidden: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        return state, torch.cat([self.to_target(hidden), previous], dim=-1)

    def logits(self, features: Tensor, frozen: Tensor) -> Tensor:
        return super().logits(features[:, : -self.rank], frozen) + self.bias(features[:, -self.rank :])

    def products(self, features: Tensor, frozen: Tensor) -> list[Product]:
        return [Product(features[:, : -self.rank], frozen), Product(features[:, -self.rank :], self.bias.weight)]


def _to_target(sizes: HeadSizes) -> nn.Module:
    return nn.Identity() if sizes.width == sizes.target_width else Linear(sizes.width, sizes.target_width, bias=False)


@dataclass(frozen=True)
class Head(ABC):
    """How a round's hidden states become logits."""

    def __post_init__(self) -> None:
        require(getattr(self, "rank", 1) >= 1, "head.rank must be at least 1.")

    @abstractmethod
    def build(self, sizes: HeadSizes) -> HeadModule: ...


@dataclass(frozen=True)
class SequentialHead(Head):
    """DLite's head: a gated state s over the round's tokens, and logits W_out Linear([s; h]) of its own.

    Args:
        rank: r.
    """

    rank: int = 320

    def build(self, sizes: HeadSizes) -> HeadModule:
        return _Sequential(sizes, self.rank)


@dataclass(frozen=True)
class RefiningHead(Head):
    """The same state, as a low-rank residual on h before the target's frozen head.

    Args:
        rank: r.
    """

    rank: int = 320

    def build(self, sizes: HeadSizes) -> HeadModule:
        return _Refining(sizes, self.rank)


@dataclass(frozen=True)
class ParallelHead(Head):
    """The target's frozen head alone, as in DFlash."""

    def build(self, sizes: HeadSizes) -> HeadModule:
        return _Parallel(sizes)


@dataclass(frozen=True)
class MarkovHead(Head):
    """The target's frozen head and a low-rank bias from the previous token, as in DSpark.

    Args:
        rank: Of the bias.
        confidence: What a confidence head reads. It learns each draft's chance to be accepted, by which
            `sampler.min_confidence` cuts a chain.
    """

    rank: int = 256
    confidence: Confidence = field(default="none", metadata=SAVED_IF_CHANGED)

    def __post_init__(self) -> None:
        super().__post_init__()
        kinds = get_args(Confidence)
        require(self.confidence in kinds, f"head.confidence must be one of {', '.join(kinds)}, not {self.confidence}.")

    def build(self, sizes: HeadSizes) -> HeadModule:
        return _Markov(sizes, self.rank, self.confidence)
