"""The checkpoint from which a run resumes."""

import time
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_dlm.storage.atomic import replacing
from lit_dlm.training.steps import step_is_complete

MAX_AGE = 15 * 60  # seconds


class LastCheckpoint(Checkpoint):
    """Replaces one file after every validation, when it has grown old, and when training ends."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # The ranks' clocks differ, and all must save or none.
        if step_is_complete(trainer) and trainer.strategy.broadcast(time.monotonic() - self._saved_at >= MAX_AGE):
            self._save(trainer)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if trainer.global_step != self._saved_step:
            trainer.save_checkpoint(self.path, weights_only=False)
            self._saved_step, self._saved_at = trainer.global_step, time.monotonic()


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning moves a checkpoint in from the temporary folder, which is not atomic across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)
