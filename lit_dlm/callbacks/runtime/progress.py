"""One progress bar for each command, which counts optimiser steps or prompts."""

import sys
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

FIGURES_SHOWN = 4


class Progress(ProgressBar):
    #: A number in shared memory that gets the share of the work that is done, for a process that draws the bar.
    relay: Any = None

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm | None = None

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._open("Training", "step", trainer.max_steps, done=trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        assert self._bar is not None
        self._bar.set_postfix(trainer.progress_bar_metrics, refresh=False)
        self._bar.update(trainer.global_step - self._bar.n)
        self._report(trainer.global_step / trainer.max_steps)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._training_bar, self._bar = self._bar, None
        if self._training_bar is None or sys.stderr.isatty():
            self._open("Validating", "batch", self.total_val_batches, leave=False)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._close()
        self._bar = self._training_bar
        if self._enabled and self._bar is not None:
            figures = [
                f"{name} {value:.4g}" for name, value in trainer.callback_metrics.items() if name.startswith("val/")
            ]
            self._bar.write(f"Step {trainer.global_step}: {', '.join(figures[:FIGURES_SHOWN])}", file=sys.stderr)

    def on_test_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._open("Answering", "prompt", trainer.num_test_batches[0], leave=False)

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._open("Answering", "prompt", trainer.num_predict_batches[0])

    def on_test_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int, *_: Any) -> None:  # type: ignore[override]
        self._advance()
        self._report((index + 1) / trainer.num_test_batches[0])

    def _report(self, share: float) -> None:
        if self.relay is not None:
            self.relay.value = share

    def _advance(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.update()

    def _close(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    on_validation_batch_end = on_predict_batch_end = _advance  # type: ignore[assignment]
    on_train_end = on_test_end = on_predict_end = on_exception = _close  # type: ignore[assignment]

    def _open(self, title: str, unit: str, total: float, *, done: int = 0, leave: bool = True) -> None:
        # In a log file every redraw stays, so there are few.
        interval = 0.1 if sys.stderr.isatty() else 30
        self._bar = tqdm(
            desc=title,
            unit=unit,
            total=total,
            initial=done,
            leave=leave,
            mininterval=interval,
            maxinterval=max(10, interval),
            dynamic_ncols=True,
            disable=not self._enabled,
        )
