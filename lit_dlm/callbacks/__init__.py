"""Ablations and diagnostics for `trainer.callbacks`. The logs, checkpoints and progress beside them are private."""

from lit_dlm.callbacks.ablation import Ablation, BlockSizeAblation, HalfLifeAblation, KVWindowAblation, SUSRegAblation
from lit_dlm.callbacks.frontier import Frontier
from lit_dlm.callbacks.geometry import EmbeddingGeometry, NoiseSchedule
from lit_dlm.callbacks.positions import BlockPositions, DraftPositions
from lit_dlm.callbacks.weight_drift import WeightDrift

__all__ = [
    "Ablation",
    "BlockPositions",
    "BlockSizeAblation",
    "DraftPositions",
    "EmbeddingGeometry",
    "Frontier",
    "HalfLifeAblation",
    "KVWindowAblation",
    "NoiseSchedule",
    "SUSRegAblation",
    "WeightDrift",
]
