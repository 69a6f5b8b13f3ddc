"""Training in a run folder: find the folder, then start, resume, or say that the run has finished."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Timer

from lit_dlm import ranks
from lit_dlm.callbacks.runtime.board import Board
from lit_dlm.callbacks.runtime.checkpoint import AtomicCheckpointIO, LastCheckpoint
from lit_dlm.callbacks.runtime.sample_text import SampleText
from lit_dlm.callbacks.study import check_studies
from lit_dlm.config.files import read_config
from lit_dlm.data.module import DataModule
from lit_dlm.errors import explain_out_of_memory, require
from lit_dlm.methods.base import Method
from lit_dlm.methods.restoring import stored_config
from lit_dlm.runs.experiment import training_experiment
from lit_dlm.runs.folder import RunFolder
from lit_dlm.runs.job import connect, hold_on_first_rank
from lit_dlm.runs.trainers import Trainers, as_list
from lit_dlm.storage.formats import CONFIG_FILE, LOG_FOLDER
from lit_dlm.training.distributed.sharding import is_sharded
from lit_dlm.training.steps import Limits, check_trainer, planned_steps
from lit_dlm.training.training_log import TrainingLog

log = logging.getLogger(__name__)

LESS_MEMORY = "data.batch_size or data.max_length, or raise trainer.accumulate_grad_batches"


def prepare_training(model: Method, data: DataModule, trainer: Trainer) -> None:
    """Read the data, and raise whatever would stop training, before a folder is made."""
    check_trainer(trainer)
    data.load_training_data()
    planned_steps(trainer, data)
    model.prepare_for(data)
    check_studies(trainer, model, data)


@dataclass
class Training:
    """One `fit` of a prepared model. All ranks make the same calls."""

    model: Method
    data: DataModule
    trainers: Trainers
    config: Mapping[str, Any]  # as `config.yaml` has it
    folder: Path  # Unless the config names it, another experiment gets a numbered one beside it.

    def try_out(self) -> None:
        """For `fast_dev_run`."""
        connect(self.trainers.plain)
        self.trainers.make([TrainingLog()]).fit(self.model, self.data)
        log.info("The trial run passed. Nothing was saved.")

    def claim(self) -> RunFolder:
        """This experiment's folder."""
        connect(self.trainers.plain)
        named = bool(self.config["trainer"]["default_root_dir"])
        if released := ranks.on_first(lambda: RunFolder.first_released(self.folder, named=named)):
            self._read_data(as_first_released=True)
            if run := ranks.on_first(lambda: next((run for run in released if run.holds(self._experiment())), None)):
                return run
        self._read_data(as_first_released=False)
        return ranks.on_first(lambda: RunFolder.claim(self.folder, self._experiment(), named=named))

    def finish(self, run: RunFolder, rehearse: Callable[[Method], None] | None = None) -> bool:
        """Train until the run has finished, and return whether there was anything left to do.

        `rehearse` gets the untrained model first, if this is the parent of another run.
        """
        if ranks.on_first(lambda: self._has_finished(run)):
            return False
        if rehearse is not None:
            # It may save the model, which transformers does on rank 0 alone.
            ranks.on_first(lambda: rehearse(self.model))
        with ExitStack() as held:
            # Several jobs may need the same parent. One trains it, and the others wait.
            hold_on_first_rank(held, run.locked(wait=rehearse is not None))
            if ranks.on_first(lambda: run.model_step >= self._last_step(run)):
                return False
            self._train(run)
        log.info(f"The model is in {run.model}.")
        return True

    def as_parent(self, rehearse: Callable[[Method], None]) -> RunFolder:
        """The run, for another to start from. One that has finished with fewer steps is taken as it is."""
        run = self.claim()
        if not ranks.on_first(lambda: self._finished_sooner(run)):
            self.finish(run, rehearse)
        return run

    def _read_data(self, *, as_first_released: bool) -> None:
        with ranks.together():
            if self.data.read_as_first_released(as_first_released):
                prepare_training(self.model, self.data, self.trainers.plain)

    def _experiment(self) -> dict[str, Any]:
        # A run may move to other devices, and their default precision comes with them.
        precision = "default" if self.trainers.precision == self.trainers.default_precision else self.trainers.precision
        return training_experiment(self.config, self.model, self.data, precision, self.trainers.callbacks)

    def _last_step(self, run: RunFolder) -> int:
        planned = planned_steps(self.trainers.plain, self.data)
        return min(planned, run.stopped_at() or planned)

    def _has_finished(self, run: RunFolder) -> bool:
        if run.code_has_changed():
            log.warning(f"{run.path} was trained with other source code. Delete the folder to train it afresh.")
        if run.model_step >= self._last_step(run):
            if stored_config(run.model)["init_args"]["sampler"] != self.model.settings()["init_args"]["sampler"]:
                log.warning("The saved model keeps its own sampler settings. Give the new ones to `predict` or `test`.")
            run.tidy_if_idle()
            cause = ", where a callback stopped it" if run.stopped_at() else ""
            log.info(f"{run.path} has finished, at step {run.model_step:,}{cause}.")
            return True
        require(
            run.checkpoint.is_file() or not run.model_step,
            f"{run.path} has a model but no checkpoint to go on from: name it as --model.backbone for a new run.",
        )
        return False

    def _finished_sooner(self, run: RunFolder) -> bool:
        """Whether the last `fit` in this folder asked for fewer steps than this one, and got them."""
        if not 0 < run.model_step < self._last_step(run):
            return False
        last = read_config(run.path / CONFIG_FILE)
        if run.model_step < Limits.in_config(last).steps(self.data):
            return False
        log.warning(
            f"{run.path} finished at step {run.model_step:,} and is used as it is, though its config now asks for "
            f"{self._last_step(run):,}. To train it further, `fit` that config itself."
        )
        return True

    def _train(self, run: RunFolder) -> None:
        step = ranks.on_first(run.checkpoint_step)
        with ranks.together():
            require(not step or run.checkpoint.is_file(), f"To resume, every node has to see {run.checkpoint}.")
        ranks.on_first(run.tidy)
        log.info(f"Resuming {run.path} from step {step:,}." if step else f"Training in {run.path}.")
        saves = self.trainers.settings.get("enable_checkpointing") is not False
        last = LastCheckpoint(run.checkpoint, self.config["checkpoint_minutes"])
        callbacks: list[Callback] = [TrainingLog(), SampleText(), *([last] if saves else [])]
        trainer = self.trainers.make(callbacks, **self._trainer_settings(run, step))
        ranks.on_first(lambda: run.record_start(step, yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True)))
        with last.deferring_signals(trainer) if saves else nullcontext():
            try:
                with explain_out_of_memory("training", LESS_MEMORY):
                    trainer.fit(self.model, self.data, ckpt_path=run.checkpoint if step else None, weights_only=True)
            except BaseException:
                if trainer.is_global_zero and trainer.global_step == 0:
                    run.give_up()
                raise
            if trainer.global_step < trainer.max_steps:
                ranks.on_first(lambda: _note_early_stop(run, trainer))
            with ranks.together():
                if trainer.is_global_zero or is_sharded(self.model):
                    self.model.save(run.model)

    def _trainer_settings(self, run: RunFolder, step: int) -> dict[str, Any]:
        configured, plain = self.trainers.settings, self.trainers.plain
        settings = {
            "default_root_dir": run.path,
            "plugins": [*as_list(configured.get("plugins")), AtomicCheckpointIO()],
        }
        if configured.get("logger") in (None, True):
            settings["logger"] = Board(run.path / LOG_FOLDER, first_step=step + 1)
        if isinstance(interval := configured.get("val_check_interval"), int):
            # In steps, like `max_steps`, so that accumulation moves nothing.
            settings["val_check_interval"] = interval * plain.accumulate_grad_batches
        if stopped_at := ranks.on_first(run.stopped_at):  # and killed before its model was saved
            settings["max_steps"] = stopped_at
        return settings


def _note_early_stop(run: RunFolder, trainer: Trainer) -> None:
    """A run that a callback has stopped is finished. One that has only run out of `max_time` is not."""
    log.warning(f"Training stopped early, at step {trainer.global_step:,} of {trainer.max_steps:,}.")
    timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
    if not any((left := timer.time_remaining()) is not None and left <= 0 for timer in timers):
        run.record_stop(trainer.global_step)
