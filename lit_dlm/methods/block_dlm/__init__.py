"""Masked block diffusion, after Efficient-DLM (arXiv 2512.14067)."""

from lit_dlm.methods.block_dlm.attention import Attention, Bidirectional, CausalPrefix, CleanPrefix, NoisyPrefix
from lit_dlm.methods.block_dlm.distilling import Distilling
from lit_dlm.methods.block_dlm.masking import (
    DecodeOrderMasking,
    Masking,
    RightmostMasking,
    TiltedMasking,
    UniformMasking,
)
from lit_dlm.methods.block_dlm.module import BlockDLM
from lit_dlm.methods.block_dlm.samplers import (
    BlockSampler,
    EntropySampler,
    FixedCountSampler,
    SelfSpeculativeSampler,
    ThresholdSampler,
)

__all__ = [
    "Attention",
    "Bidirectional",
    "BlockDLM",
    "BlockSampler",
    "CausalPrefix",
    "CleanPrefix",
    "DecodeOrderMasking",
    "Distilling",
    "EntropySampler",
    "FixedCountSampler",
    "Masking",
    "NoisyPrefix",
    "RightmostMasking",
    "SelfSpeculativeSampler",
    "ThresholdSampler",
    "TiltedMasking",
    "UniformMasking",
]
