"""Training a converted model to be sure of more tokens in a pass (after dParallel, arXiv 2509.26488)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_dlm.errors import require
from lit_dlm.methods.block_dlm.blocks import MaskedBlocks
from lit_dlm.methods.block_dlm.masking import Masks


class Forcing(NamedTuple):
    """[n] each."""

    weight: Tensor
    temperature: Tensor


@dataclass(frozen=True)
class Distilling:
    """Adds to the loss of a mask that is already predicted right: its entropy. Train on the model's own answers.

    Args:
        entropy_weight: Of that entropy, beside the cross-entropy.
        temperature: Divides the logits whose entropy is taken.
        masked_share: The fraction of every block to mask, at least one position. By default it is drawn.
        complement: Train on each block a second time, with its masks and its visible tokens exchanged.
    """

    entropy_weight: float = 2.0
    temperature: float = 0.5
    masked_share: float | None = None
    complement: bool = False

    def __post_init__(self) -> None:
        weight, temperature, share = self.entropy_weight, self.temperature, self.masked_share
        require(0 <= weight < math.inf, f"distilling.entropy_weight must be finite and 0 or more, not {weight}.")
        require(0 < temperature < math.inf, f"distilling.temperature must be finite and positive, not {temperature}.")
        require(share is None or 0 <= share <= 1, f"distilling.masked_share must be from 0 to 1, not {share}.")

    def copies(self, blocks: MaskedBlocks, masks: Masks) -> tuple[MaskedBlocks, Masks]:
        """With `complement` every scored position is masked in just one copy, so none needs a weight."""
        if not self.complement:
            return blocks, masks
        masked = torch.cat([masks.masked, blocks.scored(masks.masked.shape[1]) & ~masks.masked])
        return blocks[torch.arange(len(blocks)).repeat(2)], Masks(masked, masks.weight.new_ones(len(masked)))

    def level(self, scored: Tensor) -> Tensor:
        """t [M] for blocks of so many scored positions: `masked_share`, rounded to whole masks and at least one."""
        assert self.masked_share is not None
        count = scored.clamp(min=1).double()
        return (self.masked_share * count).round().clamp(min=1) / count

    def forcing(self, is_forced: Tensor) -> Forcing:
        """For the scored rows [n] of a pass."""
        return Forcing(self.entropy_weight * is_forced.float(), torch.full(is_forced.shape, float(self.temperature)))


def forced_losses(logits: Tensor, targets: Tensor, weight: Tensor, temperature: Tensor) -> Tensor:
    """[n] from logits [n, V]: the cross-entropy, and the weighted entropy of the rows that are right."""
    logits = logits.float()
    sharpened = (logits / temperature[:, None]).log_softmax(-1)
    entropy = -(sharpened.exp() * sharpened).sum(-1)
    return F.cross_entropy(logits, targets, reduction="none") + weight * (logits.argmax(-1) == targets) * entropy
