"""`fit`: find the run's folder, then start, resume, or say that it has finished."""

import logging
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from lightning import Callback

from lit_dlm import ranks
from lit_dlm.callbacks.runtime.board import Board
from lit_dlm.callbacks.runtime.checkpoint import AtomicCheckpointIO, LastCheckpoint
from lit_dlm.callbacks.runtime.sample_text import SampleText
from lit_dlm.callbacks.study import studies
from lit_dlm.config.files import default_run_folder
from lit_dlm.errors import explain_out_of_memory, require
from lit_dlm.methods.loading import stored_config
from lit_dlm.program import program
from lit_dlm.runs.experiment import training_experiment
from lit_dlm.runs.folder import LOG_FOLDER, RunFolder
from lit_dlm.runs.job import hold_on_first_rank
from lit_dlm.training.distributed.sharding import is_sharded
from lit_dlm.training.steps import planned_steps
from lit_dlm.training.training_log import TrainingLog

if TYPE_CHECKING:
    from lit_dlm.runs.setting_up import CLI

log = logging.getLogger(__name__)

LESS_MEMORY = "data.batch_size or data.max_length, or raise trainer.accumulate_grad_batches"


def fit_in_run_folder(cli: "CLI") -> None:
    if cli.settings.trainer.fast_dev_run:
        cli.make_trainer([TrainingLog()]).fit(cli.model, cli.datamodule)
        log.info("The trial run passed. Nothing was saved.")
        return
    run = cli.run_folder = ranks.on_first(lambda: _claim(cli))
    steps = planned_steps(cli.trainer, cli.datamodule)
    if not ranks.on_first(lambda: _has_finished(cli, run, steps)):
        _finish(cli, run, steps)
    if cli.before_training is None:
        log.info(f"Next: {program()} predict --ckpt_path {run.path} --data.predict PROMPTS --output out.jsonl")


def _finish(cli: "CLI", run: RunFolder, steps: int) -> None:
    if (before_training := cli.before_training) is not None:
        # It may save the model, which transformers does on rank 0 alone.
        ranks.on_first(lambda: before_training(cli.model))
    with ExitStack() as held:
        # Several jobs may need the same earlier run. One trains it, and the others wait.
        hold_on_first_rank(held, run.locked(wait=cli.before_training is not None))
        if ranks.on_first(lambda: run.model_step >= steps):
            return
        _train(cli, run)
    reached = cli.trainer.global_step
    if reached < steps:
        log.warning(f"Training stopped early, at step {reached:,} of {steps:,}.")
    log.info(f"The model is in {run.model}.")


def _has_finished(cli: "CLI", run: RunFolder, steps: int) -> bool:
    if run.code_has_changed():
        log.warning(f"{run.path} was trained with other source code. Delete the folder to train it afresh.")
    if run.model_step >= steps:
        if stored_config(run.model)["init_args"]["sampler"] != cli.model.settings()["init_args"]["sampler"]:
            log.warning("The saved model keeps its own sampler settings. Give the new ones to `predict` or `test`.")
        run.tidy_if_idle()
        log.info(f"{run.path} has finished, at step {run.model_step:,}.")
        return True
    require(
        run.checkpoint.is_file() or not run.model_step,
        f"{run.path} has a model but no checkpoint to go on from: name it as --model.backbone for a new run.",
    )
    return False


def _claim(cli: "CLI") -> RunFolder:
    # A run may move to other devices, and their default precision comes with them.
    precision = "default" if cli.precision() == cli.default_precision() else cli.precision()
    config = yaml.safe_load(cli.resolved_config())
    experiment = training_experiment(config, cli.model, cli.datamodule, precision, studies(cli.trainer))
    named, configs = cli.settings.trainer.default_root_dir, cli.arguments.configs
    default = default_run_folder(configs[0]) if configs else Path("runs") / type(cli.model).__name__
    run = RunFolder.claim(Path(named or default), experiment, named=named is not None)
    if named is None and run.path != default:
        log.info(f"{default} holds another experiment, so this one is in {run.path}.")
    return run


def _train(cli: "CLI", run: RunFolder) -> None:
    step = ranks.on_first(run.checkpoint_step)
    ranks.on_first(run.tidy)
    checkpoint = run.checkpoint if step else None
    log.info(f"Resuming {run.path} from step {step:,}." if checkpoint else f"Training in {run.path}.")
    if cli.arguments.model_name is not None and not checkpoint:
        log.info(f"This is a new run, from the weights of {cli.arguments.model_name}.")

    saves = cli.settings.trainer.enable_checkpointing is not False
    last = LastCheckpoint(run.checkpoint, cli.settings.checkpoint_minutes)
    callbacks: list[Callback] = [TrainingLog(), SampleText(), *([last] if saves else [])]
    trainer = cli.make_trainer(callbacks, **_trainer_settings(cli, run, step))
    cli.settings.ckpt_path = None
    ranks.on_first(lambda: run.record_start(step, cli.resolved_config()))
    with last.deferring_signals(trainer) if saves else nullcontext():
        try:
            with explain_out_of_memory("training", LESS_MEMORY):
                trainer.fit(cli.model, cli.datamodule, ckpt_path=checkpoint, weights_only=True)
        except BaseException:
            if trainer.is_global_zero and trainer.global_step == 0:
                run.give_up()
            raise
        with ranks.together():
            if trainer.is_global_zero or is_sharded(cli.model):
                cli.model.save(run.model)


def _trainer_settings(cli: "CLI", run: RunFolder, step: int) -> dict[str, Any]:
    configured = cli.config_init["fit"].trainer
    plugins = configured.plugins or []
    settings = {
        "default_root_dir": run.path,
        "plugins": [*(plugins if isinstance(plugins, list) else [plugins]), AtomicCheckpointIO()],
    }
    if configured.logger in (None, True):
        settings["logger"] = Board(run.path / LOG_FOLDER, first_step=step + 1)
    if isinstance(configured.val_check_interval, int):
        # In steps, like `max_steps`, so that accumulation moves nothing.
        settings["val_check_interval"] = configured.val_check_interval * configured.accumulate_grad_batches
    return settings
