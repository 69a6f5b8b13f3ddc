"""Blocks, with what the attention patterns and the masking need to know of them."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from lit_dlm.methods.shared.blocks import Blocks


@dataclass(frozen=True)
class MaskedBlocks(Blocks):
    size: Tensor  # [M] the block size B that the masking's tilt is measured in
    noisy_prefix: Tensor  # [M] how many of the tokens before it the block sees in their noisy form

    @classmethod
    def after_clean_prefix(cls, blocks: Blocks) -> Self:
        return cls(**vars(blocks), size=blocks.width, noisy_prefix=torch.zeros_like(blocks.width))

    def for_likelihood(self) -> Self:
        return replace(super().for_likelihood(), noisy_prefix=torch.zeros_like(self.noisy_prefix))
