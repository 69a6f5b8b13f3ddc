"""Turn an autoregressive language model into one that produces several tokens per forward pass.

Public are the names in `__all__` here, in each package under `lit_dlm.methods`, and in the few others that
the manual's page on architecture lists. All else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_dlm.backbone.lora import LoRA
    from lit_dlm.data.module import DataModule
    from lit_dlm.engine.results import Generation
    from lit_dlm.engine.sampler import Sampler
    from lit_dlm.errors import UserError
    from lit_dlm.methods.autoregressive import Autoregressive
    from lit_dlm.methods.block_dlm import BlockDLM
    from lit_dlm.methods.dlite import DLiteDrafter
    from lit_dlm.methods.loading import load
    from lit_dlm.methods.pdd import PDDStudent
    from lit_dlm.methods.sigma import SigmaContinuous
    from lit_dlm.runs.scripting import fit
    from lit_dlm.runs.sweeping.running import sweep
    from lit_dlm.training.distributed.fsdp import FSDP
    from lit_dlm.training.optimizer import AdamW, Muon, TorchOptimizer
    from lit_dlm.training.schedules import Cosine, TorchSchedule, WarmupStableDecay

__all__ = [
    "FSDP",
    "AdamW",
    "Autoregressive",
    "BlockDLM",
    "Cosine",
    "DLiteDrafter",
    "DataModule",
    "Generation",
    "LoRA",
    "Muon",
    "PDDStudent",
    "Sampler",
    "SigmaContinuous",
    "TorchOptimizer",
    "TorchSchedule",
    "UserError",
    "WarmupStableDecay",
    "fit",
    "load",
    "sweep",
]

# Imported on first use, so that the command line can answer before torch has loaded.
_HOMES = {
    "AdamW": "training.optimizer",
    "Autoregressive": "methods.autoregressive",
    "BlockDLM": "methods.block_dlm",
    "Cosine": "training.schedules",
    "DLiteDrafter": "methods.dlite",
    "DataModule": "data.module",
    "FSDP": "training.distributed.fsdp",
    "Generation": "engine.results",
    "LoRA": "backbone.lora",
    "Muon": "training.optimizer",
    "PDDStudent": "methods.pdd",
    "SigmaContinuous": "methods.sigma",
    "Sampler": "engine.sampler",
    "TorchOptimizer": "training.optimizer",
    "TorchSchedule": "training.schedules",
    "UserError": "errors",
    "WarmupStableDecay": "training.schedules",
    "fit": "runs.scripting",
    "load": "methods.loading",
    "sweep": "runs.sweeping.running",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lit_dlm' has no attribute {name!r}")
    return getattr(import_module(f"lit_dlm.{_HOMES[name]}"), name)
