"""The paper's three attention patterns. Each cuts answers into noisy blocks, and decodes to match."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch

from lit_dlm.backbone.model import Backbone
from lit_dlm.errors import require
from lit_dlm.methods.block_dlm.blocks import MaskedBlocks
from lit_dlm.methods.block_dlm.decoding import BlockStepper, CanvasStepper, DenoiserSettings, WholePromptStepper
from lit_dlm.methods.block_dlm.samplers import BlockSampler
from lit_dlm.methods.shared.blocks import Answers


@dataclass(frozen=True)
class Attention(ABC):
    """What a noisy token sees."""

    @abstractmethod
    def cut(self, answers: Answers, block_size: int) -> MaskedBlocks: ...

    def stepper(self, backbone: Backbone, sampler: BlockSampler, denoiser: DenoiserSettings) -> BlockStepper:
        return (WholePromptStepper if sampler.whole_prompt else BlockStepper)(backbone, sampler, denoiser)


@dataclass(frozen=True)
class CleanPrefix(Attention):
    """A noisy block sees itself and the clean blocks before it, just as in decoding."""

    def cut(self, answers: Answers, block_size: int) -> MaskedBlocks:
        return MaskedBlocks.after_clean_prefix(answers.blocks(block_size))


@dataclass(frozen=True)
class NoisyPrefix(Attention):
    """In training, a noisy block sees the earlier blocks of its answer in their noisy form."""

    def cut(self, answers: Answers, block_size: int) -> MaskedBlocks:
        blocks = MaskedBlocks.after_clean_prefix(answers.blocks(block_size))
        return replace(blocks, noisy_prefix=blocks.start - blocks.answer_start // block_size * block_size)


@dataclass(frozen=True)
class Bidirectional(Attention):
    """Prompt and answer all see each other, at one noise level, so nothing can be cached.

    Args:
        canvas: The tokens after the prompt, in training and in decoding. A shorter answer is filled with EOS,
            and a longer one goes on in the next canvas.
    """

    canvas: int = 256

    def __post_init__(self) -> None:
        require(self.canvas >= 1, f"attention.canvas must be at least 1, not {self.canvas}.")

    def cut(self, answers: Answers, block_size: int) -> MaskedBlocks:
        canvases = MaskedBlocks.after_clean_prefix(answers.blocks(self.canvas, from_answer_start=True))
        # Each copy holds all that precedes its canvas, as fixed text.
        return replace(
            canvases,
            start=torch.zeros_like(canvases.start),
            width=canvases.start + self.canvas,
            answer_start=canvases.start,
        )

    def stepper(self, backbone: Backbone, sampler: BlockSampler, denoiser: DenoiserSettings) -> BlockStepper:
        return CanvasStepper(backbone, sampler, denoiser, self.canvas)
