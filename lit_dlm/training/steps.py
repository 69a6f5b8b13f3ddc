"""Training is counted in optimiser steps. To Lightning, the data is one endless epoch."""

import math
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LearningRateMonitor

from lit_dlm.data.module import DataModule
from lit_dlm.errors import require

UNFIT_CALLBACKS = {
    LearningRateMonitor: "the rates are logged already, as learning_rate/*",
    GradientAccumulationScheduler: "data.batch_size alone sets the examples of a step",
}


def check_trainer(trainer: Trainer) -> None:
    """Refuse the Trainer's settings that do not fit our training."""
    require(
        trainer.max_steps != 0 and trainer.max_epochs != 0,
        "trainer.max_steps and max_epochs must be at least 1.",
    )
    require(trainer.accumulate_grad_batches >= 1, "trainer.accumulate_grad_batches must be at least 1.")
    check_precision(trainer)
    require((trainer.gradient_clip_val or 0) >= 0, "trainer.gradient_clip_val must be 0 (off) or more.")
    interval = getattr(trainer, "val_check_interval", 1)  # a time is kept under another name
    require(
        interval >= 1 if isinstance(interval, int) else interval == 1.0 or not isinstance(interval, float),
        f"trainer.val_check_interval must be a number of steps or a time, not {interval}.",
    )
    require(
        getattr(trainer, "fast_dev_run", False)
        or (trainer.limit_train_batches == 1 and isinstance(trainer.limit_train_batches, float)),
        "trainer.limit_train_batches and overfit_batches do not apply to an endless stream: set trainer.max_steps.",
    )
    require(
        trainer.check_val_every_n_epoch in (1, None),
        "trainer.check_val_every_n_epoch does not apply to an endless stream: set trainer.val_check_interval.",
    )
    require(
        not (trainer.min_steps or trainer.min_epochs),
        "trainer.min_steps and min_epochs do not apply to an endless stream: leave them out.",
    )
    for kind, reason in UNFIT_CALLBACKS.items():
        is_given = any(isinstance(callback, kind) for callback in trainer.callbacks)  # type: ignore[attr-defined]
        require(not is_given, f"Leave {kind.__name__} out of trainer.callbacks: {reason}.")


def check_precision(trainer: Trainer) -> None:
    require(
        trainer.precision in ("32-true", "bf16-mixed", "16-mixed"),
        f"trainer.precision {trainer.precision} does not keep the weights in fp32: use 32-true or bf16-mixed.",
    )


def planned_steps(trainer: Trainer, data: DataModule) -> int:
    """The lowest of `max_steps` and the steps that `max_epochs` and `data.token_budget` come to."""
    limits = [trainer.max_steps] if trainer.max_steps >= 0 else []
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        limits.append(math.ceil(trainer.max_epochs * data.train_examples / data.batch_size))
    if data.budget_steps is not None:
        limits.append(data.budget_steps)
    require(
        limits,
        "Set trainer.max_steps or trainer.max_epochs to 1 or more, or data.token_budget: "
        "the learning rate's schedule needs an end.",
    )
    return min(limits)


def step_is_complete(trainer: Trainer) -> bool:
    """After a training batch: whether it was the last of its optimiser step."""
    return not trainer.fit_loop._should_accumulate()


def align_progress(checkpoint: dict[str, Any], accumulate_grad_batches: int) -> None:
    """Rewrite Lightning's counters from the step alone, so that a run resumes alike wherever in a step it was
    saved, and with any accumulation."""
    loop = checkpoint["loops"]["fit_loop"]
    step = checkpoint["global_step"]
    for key, count in (
        ("epoch_loop.batch_progress", step * accumulate_grad_batches),
        ("epoch_loop.val_loop.batch_progress", 0),
    ):
        counters = dict.fromkeys(("ready", "started", "processed", "completed"), count)
        loop[key] = {"total": counters, "current": dict(counters), "is_last_batch": False}
    in_first_epoch = {"ready": 1, "started": 1, "processed": 0, "completed": 0}
    loop["epoch_progress"] = {"total": in_first_epoch, "current": dict(in_first_epoch)}
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step
