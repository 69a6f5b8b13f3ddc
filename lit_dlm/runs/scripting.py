"""`lit_dlm.fit`: the command of that name, for a model and data that a script or notebook has built."""

import inspect
import logging
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from lightning import Callback

from lit_dlm.callbacks.study import Study, deciding_arguments, given_arguments
from lit_dlm.config.parsed import CHECKPOINT_MINUTES, TRAINER_DEFAULTS
from lit_dlm.data.module import DataModule
from lit_dlm.errors import Interrupted, UserError, require
from lit_dlm.methods.base import Method
from lit_dlm.runs.fitting import Training, prepare_training
from lit_dlm.runs.folder import RunFolder
from lit_dlm.runs.trainers import Trainers
from lit_dlm.storage.checkpoints import assemble, open_checkpoint
from lit_dlm.storage.fingerprint import fingerprint_weights
from lit_dlm.storage.settings import class_path, to_json

# As each was when it first came, since training changes its attributes.
_descriptions: WeakKeyDictionary[Callback, dict[str, Any]] = WeakKeyDictionary()


def fit(
    model: Method,
    data: DataModule,
    folder: str | Path,
    *,
    checkpoint_minutes: float = CHECKPOINT_MINUTES,
    **trainer_settings: Any,
) -> Path:
    """Train `model` in a run folder, and return that folder.

    The same call with a model built the same way resumes the run exactly. If the run has finished, `model` gets its
    weights. Call `lightning.seed_everything` before building the model, as the command line does with 0.

    Args:
        folder: It may hold no other experiment.
        checkpoint_minutes: Save a checkpoint at least this often, and after every validation.
        trainer_settings: Arguments of `Trainer`, with the command line's defaults.
    """
    require(isinstance(model, Method), f"fit takes a lit-dlm model, not a {type(model).__name__}.")
    require(isinstance(data, DataModule), f"fit takes its data as a lit_dlm.DataModule, not a {type(data).__name__}.")
    require("default_root_dir" not in trainer_settings, "The run's folder is fit's third argument.")
    require(checkpoint_minutes >= 0, f"checkpoint_minutes must be 0 or more, not {checkpoint_minutes}.")
    _show_messages()
    folder, seed = Path(folder).expanduser(), int(os.environ.get("PL_GLOBAL_SEED", 0))
    trainers = Trainers({**TRAINER_DEFAULTS, **trainer_settings, "default_root_dir": str(folder)})
    config: dict[str, Any] = {
        "seed_everything": seed,
        "trainer": {**_storable(trainers.settings), "callbacks": [*map(_describe, trainers.callbacks)] or None},
        "model": model.settings(),
        "data": data.settings(),
        "checkpoint_minutes": checkpoint_minutes,
    }
    config["model"]["init_args"] |= dict.fromkeys(model.filled_in)
    if model.has_trained:
        model.start_fingerprint = fingerprint_weights(model.state_dict())
    data.attach(model.codec, model.context_length, seed, branches=model.reads_branches)
    data.read_as_first_released(bool(RunFolder.first_released(folder, named=True)))
    prepare_training(model, data, trainers.plain)
    training = Training(model, data, trainers, config, folder)
    if trainer_settings.get("fast_dev_run"):
        training.try_out()
        return folder
    run = _claim(training)
    try:
        if not training.finish(run):
            _take_weights(model, run, trainers)
    except Interrupted as stop:
        if stop.exit_status == 128 + signal.SIGINT:
            raise KeyboardInterrupt(str(stop)) from None
        raise
    return run.path


def _claim(training: Training) -> RunFolder:
    try:
        return training.claim()
    except UserError as error:
        advice = "This model has trained already: to resume, build it again. " * training.model.has_trained
        raise UserError(advice + str(error).replace("set trainer.default_root_dir to", "name")) from None


def _take_weights(model: Method, run: RunFolder, trainers: Trainers) -> None:
    """Leave the model as the training of this finished run would have."""
    require(run.checkpoint.is_file(), f"{run.path} has finished and keeps no checkpoint: open it with lit_dlm.load.")
    checkpoint = open_checkpoint(run.checkpoint)
    weights = {"state_dict": assemble(checkpoint["state_dict"])}
    model.on_load_checkpoint(weights)
    model.load_state_dict(weights["state_dict"])
    model.note_training(stored_as=run.model)
    for callback in trainers.callbacks:
        if isinstance(callback, Study):
            callback.apply(model, checkpoint["global_step"] - 1)


def _describe(callback: Callback) -> dict[str, Any]:
    """As a config would. A callback that is no study is known by the arguments that it keeps as attributes."""
    if isinstance(callback, Study):
        arguments = given_arguments(callback)
        deciding = {name: to_json(arguments[name]) for name in deciding_arguments(callback) or ()}
        return {"class_path": class_path(type(callback)), "init_args": _storable(arguments) | deciding}
    names = inspect.signature(type(callback)).parameters
    kept = _storable({name: getattr(callback, name) for name in names if hasattr(callback, name)})
    return _descriptions.setdefault(callback, {"class_path": class_path(type(callback)), "init_args": kept})


def _storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a config file can hold. A logger or a strategy, say, is the script's own affair."""
    found = {}
    for name, value in settings.items():
        with suppress(UserError):
            found[name] = to_json(value)
    return found


def _show_messages() -> None:
    """As Lightning does with its own, unless the program has set up logging."""
    log = logging.getLogger("lit_dlm")
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
