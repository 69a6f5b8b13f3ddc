"""Training is counted in optimiser steps. To Lightning, the data is one endless epoch."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from lightning import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, GradientAccumulationScheduler

from lit_dlm.data.module import DataModule
from lit_dlm.errors import require
from lit_dlm.training.lightning_internals import validate_on_time_together

UNFIT_CALLBACKS = {
    GradientAccumulationScheduler: "Leave GradientAccumulationScheduler out of trainer.callbacks: "
    "data.batch_size alone sets the examples of a step.",
    BatchSizeFinder: "scale_batch_size does not apply, as data.batch_size is part of the experiment: "
    "keep it, and raise accumulate_grad_batches until a step fits in memory.",
}


class Limits(NamedTuple):
    """The settings that end a run, as the user gave them."""

    max_steps: int
    max_epochs: int | None
    limit_train_batches: float
    token_budget: float | None = None  # by default the data's

    @classmethod
    def of(cls, trainer: Trainer) -> "Limits":
        now = cls(trainer.max_steps, trainer.max_epochs, trainer.limit_train_batches)
        given, planned = _planned.get(trainer, (now, None))
        return now._replace(
            max_steps=given.max_steps if now.max_steps == planned else now.max_steps,
            limit_train_batches=given.limit_train_batches,
        )

    @classmethod
    def in_config(cls, config: Mapping[str, Any]) -> "Limits":
        trainer = config["trainer"]
        limit = trainer.get("overfit_batches") or trainer.get("limit_train_batches") or 1.0
        return cls(trainer.get("max_steps", -1), trainer.get("max_epochs"), limit, config["data"].get("token_budget"))

    def steps(self, data: DataModule) -> int:
        """The lowest of `max_steps` and the steps that `max_epochs` and the token budget come to."""
        limits = [self.max_steps] if self.max_steps >= 0 else []
        if self.max_epochs is not None and self.max_epochs >= 0:
            limits.append(math.ceil(self.max_epochs * data.epoch_steps(self.limit_train_batches)))
        if budget := self.token_budget or data.token_budget:
            limits.append(data.steps_for(budget))
        require(
            limits,
            "Set trainer.max_steps or trainer.max_epochs to 1 or more, or data.token_budget: "
            "the learning rate's schedule needs an end.",
        )
        return min(limits)


# For each Trainer whose limits we have replaced: the user's own, and the steps that they came to.
_planned: WeakKeyDictionary[Trainer, tuple[Limits, int]] = WeakKeyDictionary()


def planned_steps(trainer: Trainer, data: DataModule) -> int:
    return Limits.of(trainer).steps(data)


def count_in_steps(trainer: Trainer, data: DataModule) -> None:
    """Turn the Trainer's limits into `max_steps`, and leave the stream of batches endless."""
    limits = Limits.of(trainer)
    _planned[trainer] = limits, limits.steps(data)
    trainer.fit_loop.epoch_loop.max_steps, trainer.limit_train_batches = limits.steps(data), 1.0
    share = trainer.limit_val_batches
    if trainer.overfit_batches and isinstance(share, float) and 0 < share < 1:  # type: ignore[attr-defined]
        # It limits validation too, which is small: Lightning would refuse a share that comes to no batch.
        trainer.limit_val_batches = max(1, int(share * len(data.val_dataloader())))


def validate_between_steps(trainer: Trainer) -> None:
    """Before the callbacks are set up, which would otherwise wait for the end of the endless epoch."""
    if trainer.check_val_every_n_epoch == 1 and trainer.limit_val_batches:
        trainer.check_val_every_n_epoch = None
    validate_on_time_together(trainer)


def schedule_by_steps(trainer: Trainer, data: DataModule) -> None:
    """A scheduler that asks to step once an epoch does so after each pass over the data."""
    batches = math.ceil(data.epoch_steps(Limits.of(trainer).limit_train_batches)) * trainer.accumulate_grad_batches
    for config in trainer.lr_scheduler_configs:
        if config.interval == "epoch" and not config.reduce_on_plateau:
            config.interval, config.frequency = "step", config.frequency * batches


def step_on_plateau(trainer: Trainer, figures: Mapping[str, float]) -> None:
    """After a validation. Lightning would wait for the end of the endless epoch."""
    known = {**trainer.callback_metrics, **figures}
    for config in trainer.lr_scheduler_configs:
        if config.interval == "epoch" and config.reduce_on_plateau:
            monitor = str(config.monitor)
            require(monitor in known, f"The schedule monitors {monitor}, which is not among {', '.join(known)}.")
            config.scheduler.step(known[monitor])  # type: ignore[arg-type]


def check_trainer(trainer: Trainer) -> None:
    """Refuse the Trainer's settings that do not fit our training."""
    require(
        trainer.max_steps != 0 and trainer.max_epochs != 0,
        "trainer.max_steps and max_epochs must be at least 1.",
    )
    require(trainer.limit_train_batches != 0, "trainer.limit_train_batches must not be 0.")
    require(trainer.accumulate_grad_batches >= 1, "trainer.accumulate_grad_batches must be at least 1.")
    check_precision(trainer)
    require((trainer.gradient_clip_val or 0) >= 0, "trainer.gradient_clip_val must be 0 (off) or more.")
    interval = getattr(trainer, "val_check_interval", 1)  # a time is kept under another name
    require(
        interval >= 1 if isinstance(interval, int) else interval == 1.0 or not isinstance(interval, float),
        f"trainer.val_check_interval must be a number of steps or a time, not {interval}.",
    )
    require(
        trainer.check_val_every_n_epoch in (1, None),
        "trainer.check_val_every_n_epoch does not apply to an endless stream: set trainer.val_check_interval.",
    )
    require(
        not (trainer.min_steps or trainer.min_epochs),
        "trainer.min_steps and min_epochs do not apply to an endless stream: leave them out.",
    )
    check_callbacks(trainer)


def check_callbacks(trainer: Trainer) -> None:
    for kind, refusal in UNFIT_CALLBACKS.items():
        require(not any(isinstance(callback, kind) for callback in trainer.callbacks), refusal)  # type: ignore[attr-defined]


def check_precision(trainer: Trainer) -> None:
    require(
        trainer.precision in ("32-true", "bf16-mixed", "16-mixed"),
        f"trainer.precision {trainer.precision} does not keep the weights in fp32: use 32-true or bf16-mixed.",
    )
