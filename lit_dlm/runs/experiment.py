"""What decides a result, as opposed to where and how fast it is computed."""

from collections.abc import Mapping, Sequence
from typing import Any

from lit_dlm.callbacks.ablation import Ablation
from lit_dlm.callbacks.study import Study
from lit_dlm.data.module import DataModule
from lit_dlm.digests import digest
from lit_dlm.methods.base import Method
from lit_dlm.storage.settings import import_class

TRAINER_SETTINGS = ("gradient_clip_val", "gradient_clip_algorithm")


def training_experiment(
    config: Mapping[str, Any], model: Method, data: DataModule, precision: str, studies: Sequence[Study]
) -> dict[str, Any]:
    ablations = [study.experiment() for study in studies if isinstance(study, Ablation)]
    return {
        **_model_settings(model, "sampler"),
        "seed_everything": config["seed_everything"],
        "data.batch_size": data.batch_size,
        "trainer.precision": precision,
        **{f"trainer.{key}": config["trainer"][key] for key in TRAINER_SETTINGS},
        "trainer.callbacks": _other_callbacks(config["trainer"]["callbacks"]),
        **{key: value for ablation in ablations for key, value in ablation.items()},
        "data": data.fingerprint()[:16],
    }


def prediction_fingerprint(model: Method, precision: str, replay: bool) -> str:
    described = {
        **_model_settings(model, "optimizer"),
        "seed": model.decoding_seed,
        "precision": precision,
        "replay": replay,
    }
    return digest(described)


def _other_callbacks(given: Any) -> list[Any] | None:
    """Those of which we do not know what they do to training. The parser has imported them already."""
    listed = given if isinstance(given, list) else [given] if given else []
    return [one for one in listed if not issubclass(import_class(one["class_path"], trust_classes=True), Study)] or None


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
