"""All that reaches into Lightning's private names.

A name is checked whenever it is used, since a patch by assignment would otherwise stop working without a word.
`pyproject.toml` caps Lightning at the minor versions that the tests pass on.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import lightning
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.tuner import lr_finder
from torch.distributed.device_mesh import DeviceMesh

from lit_dlm import ranks
from lit_dlm.errors import require


def has_trainer(module: LightningModule) -> bool:
    return _get(module, "_trainer") is not None


def data_source(trainer: Trainer) -> object:
    """What the running `fit`, `test` or `predict` was given: a DataModule, a loader, or else the model."""
    loops = {"fit": trainer.fit_loop, "test": trainer.test_loop, "predict": trainer.predict_loop}
    return _get(loops[trainer.state.fn or "fit"], "_data_source").instance


# The training loop


def is_finding_learning_rate(trainer: Trainer) -> bool:
    """Whether these steps are `lr_find`'s, which it takes back."""
    recorder = _get(lr_finder, "_LRCallback")
    return any(isinstance(callback, recorder) for callback in trainer.callbacks)  # type: ignore[attr-defined]


def step_is_complete(trainer: Trainer) -> bool:
    """After a training batch: whether it was the last of its optimiser step."""
    return not _get(trainer.fit_loop, "_should_accumulate")()


def enter_loop_even_if_done(trainer: Trainer) -> None:
    """Have Lightning call `on_train_start` although no step is left."""
    loop = trainer.fit_loop
    _get(type(loop), "skip")
    loop.__class__ = type("EnteredFitLoop", (type(loop),), {"skip": False})


def without_signal_handlers(trainer: Trainer) -> Trainer:
    """Turn off Lightning's handlers, which talk to the other ranks in mid-step, exit with status 0, and under SLURM
    save and requeue on their own."""
    _set(_get(trainer, "_signal_connector"), "register_signal_handlers", lambda: None)
    # With nothing to announce, this would only make the host wait for the GPU before every batch.
    _set(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)
    return trainer


# Validation


def validate_on_time_together(trainer: Trainer) -> None:
    """With a time as `val_check_interval`, each rank would decide by its own clock, and also in mid-step."""
    seconds, loop = _get(trainer, "_val_check_time_interval"), trainer.fit_loop.epoch_loop
    if seconds is None:
        return
    # Lightning leaves this unset, and then reads it.
    trainer.val_check_interval = timedelta(seconds=seconds)  # type: ignore[assignment]
    is_due_here = _get(type(loop), "_should_check_val_fx")

    def is_due(data_fetcher: Any) -> bool:
        return step_is_complete(trainer) and bool(ranks.largest(int(is_due_here(loop, data_fetcher)))[0])

    _set(loop, "_should_check_val_fx", is_due)


def validation_follows(trainer: Trainer) -> bool:
    """Whether Lightning will validate after this step. All ranks ask."""
    if trainer.global_step >= trainer.max_steps:
        return trainer.enable_validation
    loop = trainer.fit_loop
    return bool(_get(loop.epoch_loop, "_should_check_val_fx")(_get(loop, "_data_fetcher")))


def validate_now(trainer: Trainer) -> None:
    """Run a validation in `fit`, between two steps."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


# Checkpoints


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """What `trainer.save_checkpoint` would write."""
    return _get(trainer, "_checkpoint_connector").dump_checkpoint(weights_only=False)


def align_progress(checkpoint: dict[str, Any], accumulate_grad_batches: int) -> None:
    """Rewrite Lightning's counters from the step alone, so that a run resumes alike wherever in a step it was
    saved, and with any accumulation."""
    loop, step = checkpoint["loops"]["fit_loop"], checkpoint["global_step"]

    def batches(count: int) -> dict[str, Any]:
        counters = dict.fromkeys(("ready", "started", "processed", "completed"), count)
        return {"total": counters, "current": dict(counters), "is_last_batch": False}

    in_first_epoch = {"ready": 1, "started": 1, "processed": 0, "completed": 0}
    for entries, key, value in (
        (loop, "epoch_loop.batch_progress", batches(step * accumulate_grad_batches)),
        (loop, "epoch_loop.val_loop.batch_progress", batches(0)),
        (loop, "epoch_progress", {"total": in_first_epoch, "current": dict(in_first_epoch)}),
        (loop.get("epoch_loop.state_dict", {}), "_batches_that_stepped", step),
    ):
        _expect(key in entries, f"the entry {key} in a checkpoint")
        entries[key] = value


# Processes


def starts_ranks_as_scripts(strategy: DDPStrategy) -> bool:
    """Whether it starts its ranks by running the script again, and does not fork or spawn them."""
    return _get(strategy, "_start_method") == "popen"


def start_other_ranks(launcher: Any) -> None:
    """Start them without Lightning's observer, which answers any exit status but 0 by killing this process."""
    _get(launcher, "_call_children_scripts")()


def connect_mesh(strategy: ModelParallelStrategy, make_mesh: Callable[[], DeviceMesh]) -> None:
    """Join the process group, and give the strategy this mesh in place of its own data and tensor dimensions."""
    _get(strategy, "_setup_distributed")()
    if _get(strategy, "_device_mesh") is None:
        _set(strategy, "_device_mesh", make_mesh())


def _get(owner: object, name: str) -> Any:
    _expect(hasattr(owner, name), f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return getattr(owner, name)


def _set(owner: object, name: str, value: Any) -> None:
    _get(owner, name)
    setattr(owner, name, value)


def _expect(is_there: bool, what: str) -> None:
    require(is_there, f"lit-dlm needs {what}, which Lightning {lightning.__version__} lacks: install lightning 2.6.")
