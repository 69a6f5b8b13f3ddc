"""History-free speculative decoding, after DLite (arXiv 2610.23787)."""

from lit_dlm.methods.dlite.decoding import DraftSampler
from lit_dlm.methods.dlite.heads import MarkovHead, ParallelHead, RefiningHead, SequentialHead
from lit_dlm.methods.dlite.layer_config import LayerConfig
from lit_dlm.methods.dlite.module import DLiteDrafter
from lit_dlm.methods.dlite.recipes import Distillation, SingleStage

__all__ = [
    "DLiteDrafter",
    "Distillation",
    "DraftSampler",
    "LayerConfig",
    "MarkovHead",
    "ParallelHead",
    "RefiningHead",
    "SequentialHead",
    "SingleStage",
]
