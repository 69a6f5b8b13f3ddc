"""Putting the layers of settings in order: the checkpoint, then config files, then the command line."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_dlm.cli.configs import locate_config, read_config
from lit_dlm.errors import require
from lit_dlm.methods.loading import stored_config
from lit_dlm.storage import formats
from lit_dlm.storage.settings import check_classes
from lit_dlm.training.run_folder import CONFIG_FILE, RECORD_FILE

# What a command takes from a run's data settings. A training batch may be far too large to decode at once.
INHERITED_DATA = {
    "validate": ("train", "val", "max_length", "batch_size", "val_size", "overlong", "cache_dir"),
    "test": ("test",),
    "predict": ("predict",),
}


@dataclass(frozen=True)
class Arguments:
    argv: list[str]  # for the parser, in which later values win
    configs: list[Path]
    model_name: str | None  # the weights that --ckpt_path names, unless it continues a run

    @classmethod
    def layered(cls, args: list[str]) -> "Arguments":
        command, *rest = args
        names, rest = _extract(rest, "--config", "-c")
        configs = [locate_config(name) for name in names]
        files = [read_config(path) for path in configs]
        named = [file.get("ckpt_path") for file in files] + _extract(rest, "--ckpt_path")[0]
        layers = [str(path) for path in configs]
        name = next((str(name) for name in reversed(named) if name), None)
        if name is not None:
            backbones = _extract(rest, "--model.backbone", "--model.init_args.backbone")[0]
            require(not backbones, "--ckpt_path and --model.backbone both name the weights: give one of them.")
            folders = [(file.get("trainer") or {}).get("default_root_dir") for file in files]
            folders += _extract(rest, "--trainer.default_root_dir")[0]
            stored, name = _stored_layer(command, name, [Path(folder).resolve() for folder in folders if folder])
            check_classes(
                stored, trust_classes=any(flag.lower() == "true" for flag in _extract(rest, "--trust_classes")[0])
            )
            methods = [file["model"].get("class_path") for file in files if isinstance(file.get("model"), dict)]
            methods = [method for method in methods + _extract(rest, "--model")[0] if method]
            if name and methods and methods[-1].rpartition(".")[2] != stored["model"]["class_path"].rpartition(".")[2]:
                # Another method takes the weights, and has no use for the settings.
                stored["model"] = {"class_path": methods[-1], "init_args": {"backbone": name}}
            layers.insert(0, json.dumps(stored))
        return cls([command, *(part for layer in layers for part in ("--config", layer)), *rest], configs, name)


def _stored_layer(command: str, name: str, output_folders: list[Path]) -> tuple[dict[str, Any], str | None]:
    """The settings that --ckpt_path brings, and its name again unless it is a run to continue."""
    run = _run_folder_of(name)
    config = read_config(run / CONFIG_FILE) if run else {"data": {}}
    if command != "fit" or run is None:
        data = {key: value for key, value in config["data"].items() if key in INHERITED_DATA.get(command, ())}
        return {"model": stored_config(name), "data": data}, name
    if Path(name) in (run, run / formats.LAST_CHECKPOINT) and output_folders[-1:] in ([], [run.resolve()]):
        config["trainer"]["default_root_dir"] = str(run)
        return config, None
    config["trainer"]["default_root_dir"] = config["model"]["init_args"]["config_overrides"] = None
    return config, name


def _extract(args: list[str], *flags: str) -> tuple[list[str], list[str]]:
    """The values of these flags, and all other arguments."""
    values, others = [], []
    remaining = iter(args)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        if flag not in flags:
            others.append(argument)
            continue
        values.append(value if equals else next(remaining, ""))
        require(values[-1], f"{flag} needs a value.")
    return values, others


def _run_folder_of(name: str) -> Path | None:
    """The run that this folder is, or that this model or checkpoint is in."""
    path = Path(name)
    candidates = [path, *path.parents][:3] if path.exists() else []
    return next((run for run in candidates if (run / RECORD_FILE).is_file() and (run / CONFIG_FILE).is_file()), None)
