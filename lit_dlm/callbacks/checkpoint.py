"""The checkpoint from which a run resumes, and stopping for one."""

import signal
import threading
import time
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_dlm import ranks
from lit_dlm.errors import Interrupted
from lit_dlm.storage.checkpoints import assemble, open_checkpoint, write_checkpoint
from lit_dlm.training.steps import step_is_complete

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]


class LastCheckpoint(Checkpoint):
    """Replaces one checkpoint after every validation, when it is `minutes` old, and when training ends.

    After a stop signal to any rank, all finish their step, save, and raise `Interrupted`.
    """

    def __init__(self, path: Path, minutes: float) -> None:
        self.path, self.minutes = path, minutes
        self._signal = 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        # Lightning's own handlers talk to the other ranks in mid-step. It puts the original ones back at the end.
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            signal.signal(number, self._note_signal)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if step_is_complete(trainer):
            self._check(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        if not trainer.sanity_checking:
            self._check(trainer)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._save(trainer)

    def _note_signal(self, number: int, _: Any) -> None:
        self._signal = number
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)  # a second Ctrl-C does not wait

    def _check(self, trainer: Trainer) -> None:
        # The ranks' clocks and signals differ, and all must save or none.
        is_old, stop = ranks.largest(int(time.monotonic() - self._saved_at >= 60 * self.minutes), self._signal)
        if is_old or stop:
            self._save(trainer)
        if stop:
            name = signal.Signals(stop).name
            raise Interrupted(
                f"Stopped by {name}. Step {trainer.global_step:,} is saved: the same command resumes.", stop
            )

    def _save(self, trainer: Trainer) -> None:
        if trainer.global_step != self._saved_step:
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
            # `trainer.save_checkpoint` would leave the other ranks waiting for one that could not write.
            with ranks.together():
                trainer.strategy.save_checkpoint(checkpoint, self.path)
            self._saved_step, self._saved_at = trainer.global_step, time.monotonic()


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning moves a checkpoint in from the temporary folder, which is not atomic across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return assemble(open_checkpoint(Path(path)))
