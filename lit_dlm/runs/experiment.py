"""What decides a result, as opposed to where and how fast it is computed."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning import Callback

from lit_dlm.callbacks.ablation import Ablation
from lit_dlm.callbacks.study import Study, deciding_arguments
from lit_dlm.config.files import read_config
from lit_dlm.data.module import DataModule
from lit_dlm.digests import digest
from lit_dlm.methods.base import Method
from lit_dlm.runs.trainers import as_list

TRAINER_SETTINGS = ("gradient_clip_val", "gradient_clip_algorithm")
OUTSIDE_ABLATIONS = "list of outside ablations"


def training_experiment(
    config: Mapping[str, Any], model: Method, data: DataModule, precision: str, callbacks: Sequence[Callback]
) -> dict[str, Any]:
    """A flat mapping, in which a missing key is as good as None. `callbacks` are those that the config describes."""
    trainer = config["trainer"]
    described = list(zip(callbacks, as_list(trainer["callbacks"]), strict=True))
    ablations = [callback.experiment() for callback in callbacks if isinstance(callback, Ablation)]
    overfit = trainer.get("overfit_batches")
    return {
        **_model_settings(model, "sampler"),
        "seed_everything": config["seed_everything"],
        "data.batch_size": data.batch_size,
        "trainer.precision": precision,
        **{f"trainer.{key}": trainer.get(key) for key in TRAINER_SETTINGS},
        "trainer.overfit_batches": math.ceil(data.epoch_steps(overfit)) if overfit else None,
        # What these do to training is unknown, so all of their arguments count.
        "trainer.callbacks": [entry for callback, entry in described if not isinstance(callback, Study)] or None,
        **{key: value for ablation in ablations for key, value in ablation.items()},
        **_outside_arguments([(callback, entry) for callback, entry in described if isinstance(callback, Study)]),
        "data": data.fingerprint()[:16],
    }


def complete_experiment(stored: Mapping[str, Any], config: Path, current: Mapping[str, Any]) -> Mapping[str, Any]:
    """A stored experiment, to compare with `current`.

    The first release left outside ablations' arguments out of it. The run's config has them.
    """
    if OUTSIDE_ABLATIONS in stored or not current.get(OUTSIDE_ABLATIONS) or not config.is_file():
        return stored
    entries = as_list(json.loads(json.dumps(read_config(config)["trainer"]["callbacks"])))
    arguments = {name: entry.get("init_args", {}) for name, entry in zip(_names(entries), entries, strict=True)}
    completed = {**stored, OUTSIDE_ABLATIONS: [name for name in current[OUTSIDE_ABLATIONS] if name in arguments]}
    for key in current:
        name, _, argument = key.partition(".")
        if name in completed[OUTSIDE_ABLATIONS]:
            completed[key] = arguments[name].get(argument, current[key])
    return completed


def prediction_fingerprint(model: Method, precision: str, replay: bool) -> str:
    described = {
        **_model_settings(model, "optimizer"),
        "seed": model.decoding_seed,
        "precision": precision,
        "replay": replay,
    }
    return digest(described)


def _outside_arguments(studies: Sequence[tuple[Study, Mapping[str, Any]]]) -> dict[str, Any]:
    """Of the studies from outside the package that change training."""
    ablations = [(keys, entry) for study, entry in studies if (keys := deciding_arguments(study)) is not None]
    names = _names([entry for _, entry in ablations])
    arguments = {
        f"{name}.{key}": value
        for name, (keys, entry) in zip(names, ablations, strict=True)
        for key, value in entry.get("init_args", {}).items()
        if key in keys
    }
    return {OUTSIDE_ABLATIONS: names, **arguments} if names else {}


def _names(callbacks: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each one's class, without its module, which may be `__main__` today. A second of a class gets a number."""
    names = [entry["class_path"].rpartition(".")[2] for entry in callbacks]
    return [f"{name} {names[:place].count(name) + 1}".removesuffix(" 1") for place, name in enumerate(names)]


def _model_settings(model: Method, *ignored: str) -> dict[str, Any]:
    settings = model.settings()
    # A model is known by its weights, and not by its name.
    for key in (*model.model_settings, *model.free_settings, *ignored):
        settings["init_args"].pop(key, None)
    return {**_flatten(settings, "model"), "starting weights": model.start_fingerprint}


def _flatten(value: Any, key: str) -> dict[str, Any]:
    if not (isinstance(value, dict) and "class_path" in value):
        return {key: value}
    flat = {key: value["class_path"]}
    for name, item in value["init_args"].items():
        flat |= _flatten(item, f"{key}.{name}")
    return flat
