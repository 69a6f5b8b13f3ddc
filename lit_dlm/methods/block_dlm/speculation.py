"""Drafting from a block of masks."""

from typing import Any

import torch
from torch import Tensor

from lit_dlm.backbone.decoders import Decoder
from lit_dlm.backbone.kv.cache import Pass
from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.model import Backbone
from lit_dlm.methods.block_dlm.adapters import DraftAdapters
from lit_dlm.methods.block_dlm.decoding import DenoiserSettings
from lit_dlm.methods.block_dlm.samplers import SelfSpeculativeSampler
from lit_dlm.methods.shared.speculation import SelfSpeculativeStepper


class MaskDraftStepper(SelfSpeculativeStepper):
    def __init__(
        self,
        backbone: Backbone,
        sampler: SelfSpeculativeSampler,
        denoiser: DenoiserSettings,
        adapters: DraftAdapters | None,
    ) -> None:
        super().__init__(backbone, sampler)
        self.set_blocks(sampler.block_size or denoiser.block_size, one_pass=sampler.one_pass)
        self.denoiser, self.adapters = denoiser, adapters

    def made_from(self) -> Any:
        return self.denoiser, self.adapters

    def use(self, decoder: Decoder, cache: PagedCache) -> None:
        super().use(decoder, cache)
        cache.clears_pages |= self.adapters is not None  # their layout gathers whole pages, under any decoder

    def block_inputs(self, noise: Tensor) -> Tensor:
        if self.adapters is not None:
            return self.adapters.mask.expand(len(noise), self.block_size, -1)
        mask = self.backbone.embed(noise.new_full((1,), self.denoiser.mask_token_id, dtype=torch.int64))
        return mask.expand(len(noise), self.block_size, -1)

    def drafting_layout(self, inputs: Pass) -> Layout:
        return inputs.layout if self.adapters is None else self.adapters.at(inputs.token_ids < 0, inputs.layout)

    def block_drafts(self, hidden: Tensor, noise: Tensor) -> Tensor:
        states = hidden.roll(int(self.denoiser.token_shift), 1).flatten(0, 1)
        return self.backbone.logits(states).argmax(-1).view(len(hidden), -1)
