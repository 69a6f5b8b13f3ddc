"""When a run validates, where Lightning would hang or leave one out."""

from datetime import timedelta
from typing import Any

from lightning import Trainer
from lightning.pytorch.loops import _FitLoop

from lit_dlm import ranks
from lit_dlm.training.steps import step_is_complete


def validating_between_steps(trainer: Trainer) -> Trainer:
    if trainer.check_val_every_n_epoch == 1:
        trainer.check_val_every_n_epoch = None  # or `EarlyStopping` may wait for the end of the endless epoch
    if (seconds := getattr(trainer, "_val_check_time_interval", None)) is not None:
        # Lightning leaves this unset, and then reads it.
        trainer.val_check_interval = timedelta(seconds=seconds)  # type: ignore[assignment]
        _agree_on_the_time(trainer)
    return trainer


def _agree_on_the_time(trainer: Trainer) -> None:
    """Each rank would decide by its own clock, and also in mid-step."""
    loop = trainer.fit_loop.epoch_loop
    is_due_here = loop._should_check_val_fx

    def is_due(data_fetcher: Any) -> bool:
        return step_is_complete(trainer) and bool(ranks.largest(int(is_due_here(data_fetcher)))[0])

    loop._should_check_val_fx = is_due  # type: ignore[method-assign]


def validation_follows(trainer: Trainer) -> bool:
    """All ranks ask this after a step."""
    loop: Any = trainer.fit_loop
    if trainer.global_step >= trainer.max_steps:
        return trainer.enable_validation
    return bool(loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def validate_now(trainer: Trainer) -> None:
    """In `fit`, between two steps."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


class _EnteredFitLoop(_FitLoop):
    skip = False


def start_even_if_done(trainer: Trainer) -> None:
    """With no step left, Lightning would not call `on_train_start`."""
    trainer.fit_loop.__class__ = _EnteredFitLoop
