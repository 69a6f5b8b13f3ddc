"""Ablations and diagnostics for `trainer.callbacks`, and what they are built from: see "Adding a callback"."""

from lit_dlm.callbacks.ablation import Ablation, BlockSizeAblation, HalfLifeAblation, KVWindowAblation, SUSRegAblation
from lit_dlm.callbacks.frontier import Frontier
from lit_dlm.callbacks.geometry import EmbeddingGeometry, NoiseSchedule
from lit_dlm.callbacks.overrides import change_setting, check_changeable
from lit_dlm.callbacks.positions import BlockPositions, DraftPositions
from lit_dlm.callbacks.problems import Grid, Problems
from lit_dlm.callbacks.projector import log_embeddings
from lit_dlm.callbacks.reporting import log_figure, log_scalars, log_text, mean_over_ranks, plot_by_index
from lit_dlm.callbacks.study import Study
from lit_dlm.callbacks.weight_drift import WeightDrift
from lit_dlm.training.lightning_internals import step_is_complete

__all__ = [
    "Ablation",
    "BlockPositions",
    "BlockSizeAblation",
    "DraftPositions",
    "EmbeddingGeometry",
    "Frontier",
    "Grid",
    "HalfLifeAblation",
    "KVWindowAblation",
    "NoiseSchedule",
    "Problems",
    "SUSRegAblation",
    "Study",
    "WeightDrift",
    "change_setting",
    "check_changeable",
    "log_embeddings",
    "log_figure",
    "log_scalars",
    "log_text",
    "mean_over_ranks",
    "plot_by_index",
    "step_is_complete",
]
