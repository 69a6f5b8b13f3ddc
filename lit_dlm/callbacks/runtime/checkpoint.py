"""The checkpoint from which a run resumes, and stopping for one."""

import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_dlm import ranks
from lit_dlm.errors import Interrupted, SharedError
from lit_dlm.storage.atomic import writing
from lit_dlm.storage.checkpoints import assemble, open_checkpoint, write_checkpoint
from lit_dlm.storage.saving import Save
from lit_dlm.training.distributed.fsdp import FSDP
from lit_dlm.training.distributed.signals import listening
from lit_dlm.training.lightning_internals import (
    dump_checkpoint,
    enter_loop_even_if_done,
    step_is_complete,
    validate_now,
    validation_follows,
)

DUE_KEY = "lit_dlm_validation_is_due"


class LastCheckpoint(Checkpoint):
    """Replaces one checkpoint after every validation, when it is `minutes` old, and when training ends.

    It is written while training goes on. A run that was saved before its step's validation had ended begins with that
    validation when it resumes.
    """

    def __init__(self, path: Path, minutes: float) -> None:
        self.path, self.minutes = path, minutes
        self._signal, self._validation_is_due = 0, False
        self._under_way: Save | None = None

    @contextmanager
    def deferring_signals(self, trainer: Trainer) -> Iterator[None]:
        """After a stop signal to any rank, all finish their step or this block, save, and raise `Interrupted`."""
        with listening(self._note_signal):
            try:
                yield
            except SharedError:  # all ranks are here, and can still commit
                self._finish()
                raise
            except Exception:
                if self._under_way is not None:  # or it would go on writing after the run's lock is gone
                    self._under_way.wait()
                raise
            self._finish()
            self._stop_if(ranks.largest(self._signal)[0], trainer)

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[DUE_KEY] = self._validation_is_due

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._validation_is_due = checkpoint.get(DUE_KEY, False)
        if self._validation_is_due:
            enter_loop_even_if_done(trainer)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._saved, self._saved_at = self._position(trainer), time.monotonic()
        self._check(trainer)
        if self._validation_is_due and trainer.enable_validation:
            validate_now(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if step_is_complete(trainer):
            self._validation_is_due = validation_follows(trainer)
            self._check(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        if not trainer.sanity_checking:
            self._validation_is_due = True  # a clock may have struck since the step ended
            self._check(trainer)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._validation_is_due = False
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._save(trainer)
        self._finish()

    def _note_signal(self, number: int) -> None:
        self._signal = number

    def _check(self, trainer: Trainer) -> None:
        # The ranks' clocks and signals differ, and all must save or none.
        is_old, stop, is_writing = ranks.largest(
            int(time.monotonic() - self._saved_at >= 60 * self.minutes),
            self._signal,
            int(self._under_way is not None and not self._under_way.is_written),
        )
        if not is_writing:
            self._finish()
        if stop or is_old:
            self._save(trainer)
        self._stop_if(stop, trainer)

    def _stop_if(self, number: int, trainer: Trainer) -> None:
        if number:
            self._finish()
            step = trainer.global_step
            state = f"Step {step:,} is saved: the same command resumes" if step else "No step was taken"
            raise Interrupted(f"Stopped by {signal.Signals(number).name}. {state}.", number)

    def _position(self, trainer: Trainer) -> tuple[int, bool]:
        return trainer.global_step, self._validation_is_due

    def _save(self, trainer: Trainer) -> None:
        if self._position(trainer) != self._saved:
            self._finish()
            # `trainer.save_checkpoint` would leave the other ranks waiting for one that could not write.
            with ranks.together(), writing(Path(tempfile.gettempdir())):  # the tokenizer's files pass through there
                checkpoint = dump_checkpoint(trainer)
            shard_count = trainer.strategy.shard_size if isinstance(trainer.strategy, FSDP) else None
            self._under_way = Save(checkpoint, self.path, shard_count)
            self._saved, self._saved_at = self._position(trainer), time.monotonic()

    def _finish(self) -> None:
        save, self._under_way = self._under_way, None
        if save is not None:
            save.finish()


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning moves a checkpoint in from the temporary folder, which is not atomic across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return assemble(open_checkpoint(Path(path)))
