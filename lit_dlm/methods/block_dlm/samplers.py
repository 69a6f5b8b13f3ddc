"""The rules for which of a block's masked positions a step fills in, and the settings of self-speculation."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lit_dlm.engine.sampler import Sampler
from lit_dlm.errors import require
from lit_dlm.storage.settings import SAVED_IF_CHANGED


@dataclass(frozen=True)
class BlockSampler(Sampler, ABC):
    """How to decode blocks. Whatever the rule, a step also accepts its most confident position.

    Args:
        block_size: The block size in decoding. By default that of training.
        blocks_from_prompt_end: Count blocks from the prompt's end, for models that were trained so elsewhere.
        whole_prompt: Read the prompt in one bidirectional pass and count blocks from its end, as NVIDIA's routine for
            Efficient-DLM does. No request can then reuse the cache of another.
        sliding: For `CausalPrefix`: after a step the block moves up to its first mask, and gets new ones at its end.
    """

    block_size: int | None = None
    blocks_from_prompt_end: bool = False
    whole_prompt: bool = field(default=False, kw_only=True, metadata=SAVED_IF_CHANGED)
    sliding: bool = field(default=False, kw_only=True, metadata=SAVED_IF_CHANGED)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.block_size is None or self.block_size >= 1,
            f"block_size must be at least 1, not {self.block_size}.",
        )

    def confidence_of(self, logits: Tensor, chosen: Tensor) -> Tensor:
        """[n] from 0 to 1, of the tokens [n] that were chosen from logits [n, V]. By default their probabilities."""
        return logits.softmax(-1).gather(-1, chosen[:, None])[:, 0]

    @abstractmethod
    def accept(self, confidence: Tensor) -> Tensor:
        """[rows, B] → [rows, B] bool. Confidence is −1 where there is no mask."""


@dataclass(frozen=True)
class ThresholdSampler(BlockSampler):
    """Accept every position that is confident enough.

    Args:
        threshold: The least probability of the chosen token, before temperature, top-k and top-p.
    """

    threshold: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.threshold <= 1, f"threshold must be between 0 and 1, not {self.threshold}.")

    def trade_off(self) -> dict[str, list[Any]]:
        return {"threshold": [0.0, 0.3, 0.5, 0.7, 0.9, 0.99]}

    def accept(self, confidence: Tensor) -> Tensor:
        return confidence >= self.threshold


@dataclass(frozen=True)
class EntropySampler(BlockSampler):
    """Accept every position whose distribution is narrow enough, as dParallel does.

    Args:
        max_entropy: In nats, before temperature, top-k and top-p.
    """

    max_entropy: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.max_entropy >= 0, f"max_entropy must be 0 or more, not {self.max_entropy}.")

    def trade_off(self) -> dict[str, list[Any]]:
        return {"max_entropy": [0.05, 0.2, 0.5, 0.7, 1.0, 2.0]}

    def confidence_of(self, logits: Tensor, chosen: Tensor) -> Tensor:
        return (-torch.special.entr(logits.softmax(-1)).sum(-1)).exp()

    def accept(self, confidence: Tensor) -> Tensor:
        return confidence >= math.exp(-self.max_entropy)


@dataclass(frozen=True)
class FixedCountSampler(BlockSampler):
    """Accept the same number of positions at every step, the most confident first.

    Args:
        tokens_per_step: How many.
    """

    tokens_per_step: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.tokens_per_step >= 1, f"tokens_per_step must be at least 1, not {self.tokens_per_step}.")

    def trade_off(self) -> dict[str, list[Any]]:
        return {"tokens_per_step": [1, 2, 4, 8]}

    def accept(self, confidence: Tensor) -> Tensor:
        best = confidence.argsort(dim=-1, descending=True, stable=True)[:, : self.tokens_per_step]
        return torch.zeros_like(confidence, dtype=torch.bool).scatter(-1, best, True)


@dataclass(frozen=True)
class SelfSpeculativeSampler(Sampler):
    """For `CausalPrefix`: masks draft a block and the causal stream verifies it, so the output is a plain `Sampler`'s.

    Args:
        block_size: The masks in a block. By default as in training.
        one_pass: Draft the next round in the pass that verifies this one, which then has B (B + 1) tokens a row.
    """

    block_size: int | None = None
    one_pass: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.block_size is None or self.block_size >= 1,
            f"block_size must be at least 1, not {self.block_size}.",
        )
