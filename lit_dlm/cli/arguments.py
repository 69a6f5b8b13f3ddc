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
    "fit": (),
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
        named = [read_config(path).get("ckpt_path") for path in configs] + _extract(rest, "--ckpt_path")[0]
        layers, name = (
            [str(path) for path in configs],
            next((str(name) for name in reversed(named) if name), None),
        )
        if name is not None:
            trusted = any(value.lower() == "true" for value in _extract(rest, "--trust_classes")[0])
            stored, name = _stored_layer(command, name)
            check_classes(stored, trust_classes=trusted)
            layers.insert(0, json.dumps(stored))
        return cls([command, *(part for layer in layers for part in ("--config", layer)), *rest], configs, name)


def _stored_layer(command: str, name: str) -> tuple[dict[str, Any], str | None]:
    run = _run_folder_of(name)
    config = read_config(run / CONFIG_FILE) if run else {"data": {}}
    if command == "fit" and run is not None and Path(name) in (run, run / formats.LAST_CHECKPOINT):
        config["trainer"]["default_root_dir"] = str(run)
        return config, None
    data = {key: value for key, value in config["data"].items() if key in INHERITED_DATA[command]}
    return {"model": stored_config(name), "data": data}, name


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
