"""Putting the layers of settings in order: the checkpoint, then config files, then the command line."""

import json
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lit_dlm.config.files import SUFFIXES, locate_config, read_config
from lit_dlm.config.yaml_text import unambiguous_yaml
from lit_dlm.errors import UserError, require
from lit_dlm.methods.restoring import stored_config
from lit_dlm.storage import formats
from lit_dlm.storage.formats import CONFIG_FILE, RECORD_FILE
from lit_dlm.storage.settings import check_classes

# These describe the run's own files, and do not pass to another that the user names.
READING = ("fields", "encoding")
# What a command takes from a run's data settings. A training batch may be far too large to decode at once.
INHERITED_DATA = {
    "validate": ("train", "val", "max_length", "batch_size", "val_size", "overlong", "cache_dir", *READING),
    "test": ("test", *READING),
    "predict": ("predict", *READING),
}
TRAINER_CLASSES = ("accelerator", "strategy", "logger", "callbacks", "profiler", "plugins")


@dataclass(frozen=True)
class Arguments:
    argv: list[str]  # for the parser, in which later values win
    configs: list[Path]
    model_name: str | None  # the weights that --ckpt_path names, unless it continues a run

    @classmethod
    def layered(cls, args: list[str]) -> "Arguments":
        command, *rest = args
        names, rest = extract(rest, "--config", "-c")
        configs = [locate_config(name) for name in names]
        files = [_with_sections(path) for path in configs]
        given = partial(_last_given, files, rest)
        layers, name = list(files), given("ckpt_path")
        if name is not None:
            backbones, _ = extract(rest, "--model.backbone", "--model.init_args.backbone")
            require(not backbones, "--ckpt_path and --model.backbone both name the weights: give one of them.")
            trusted = (_last_given([], rest, "trust_classes") or "").lower() == "true"
            method, folder = given("model.class_path"), given("trainer.default_root_dir")
            stored, name = _stored_layer(command, name, method, folder, trusted)
            sources = {"fit": ["train"], "validate": ["train", "val"]}.get(command, [command])
            if name is not None and any(given(f"data.{source}") for source in sources):
                stored["data"] = {key: value for key, value in stored["data"].items() if key not in READING}
            layers.insert(0, stored)
        # The parser would take 1:00:00:00 for 216,000 steps, in base 60. With a leading zero it stays a time.
        if re.fullmatch(r"[1-9]\d*(:\d+)+", interval := _last_given(layers, rest, "trainer.val_check_interval") or ""):
            rest.append(f"--trainer.val_check_interval=0{interval}")
        # Given the paths, the parser would read the files again, by rules of its own.
        texts = (part for layer in layers for part in ("--config", unambiguous_yaml(layer)))
        return cls([command, *texts, *rest], configs, name)


def trust_flags(model: dict[str, Any]) -> list[str]:
    """What a command needs in order to open a stored model with these settings."""
    try:
        check_classes(model, trust_classes=False)
    except UserError:
        return ["--trust_classes", "true"]
    return []


def _with_sections(path: Path) -> dict[str, Any]:
    """A section may be a file beside the config, as in `data: gsm8k.yaml`."""
    config = read_config(path)
    for section in ("model", "data", "trainer"):
        if isinstance(name := config.get(section), str) and name.endswith(SUFFIXES):
            config[section] = read_config(locate_config(str(path.parent / Path(name).expanduser())))
    return config


def _stored_layer(
    command: str, name: str, method: str | None, folder: str | None, trusted: bool
) -> tuple[dict[str, Any], str | None]:
    """The settings that --ckpt_path brings, and its name again unless it is a run to continue.

    `method` and `folder` are the model's class and the run's folder, if the user has named them.
    """
    run = run_folder_of(name)
    config = read_config(run / CONFIG_FILE) if run else {"data": {}}
    if command != "fit" or run is None:
        data = {key: value for key, value in config["data"].items() if key in INHERITED_DATA.get(command, ())}
        config = {"model": stored_config(name), "data": data}
    check_classes(config, trust_classes=trusted)
    if not trusted:
        _refuse_indirect_classes(config, name)
    same_method = method is None or method.rpartition(".")[2] == config["model"]["class_path"].rpartition(".")[2]
    if not same_method:
        config["model"] = {"class_path": method, "init_args": {"backbone": name}}
    if command != "fit" or run is None:
        return config, name
    same_folder = folder is None or Path(folder).resolve() == run.resolve()
    if same_method and same_folder and Path(name) in (run, run / formats.LAST_CHECKPOINT):
        config["trainer"]["default_root_dir"] = str(run)
        return config, None
    config["trainer"]["default_root_dir"] = config["model"]["init_args"]["config_overrides"] = None
    return config, name


def _refuse_indirect_classes(config: dict[str, Any], name: str) -> None:
    """We store neither a config file in place of a model, nor a bare import path among the Trainer's settings."""
    models = [value for value in config["model"]["init_args"].values() if str(value).endswith(SUFFIXES)]
    given = [(config.get("trainer") or {}).get(key) for key in TRAINER_CLASSES]
    parts = [part for value in given for part in (value if isinstance(value, list) else [value])]
    for value in [*models, *(part for part in parts if isinstance(part, str) and not part.isidentifier())]:
        raise UserError(f"{name} names {value}, which may run code: if you trust it, pass --trust_classes true.")


def _last_given(layers: list[dict[str, Any]], args: list[str], key: str) -> str | None:
    """A setting's value, before the parser has seen any."""
    values: list[Any] = list(layers)
    for part in key.split("."):
        values = [value.get(part) for value in values if isinstance(value, dict)]
    values += extract(args, f"--{key.removesuffix('.class_path')}")[0]
    return next((str(value) for value in reversed(values) if value not in (None, "")), None)


def as_text(value: Any) -> str:
    """As it would be typed after a flag."""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def extract(args: list[str], *flags: str) -> tuple[list[str], list[str]]:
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


def run_folder_of(name: str) -> Path | None:
    """The run that this folder is, or whose model or checkpoint this is. Any other model in a run is its own."""
    path = Path(name).expanduser()
    if path.name == formats.MODEL_FOLDER:
        path = path.parent
    elif path.parent.name == Path(formats.LAST_CHECKPOINT).parent.name:
        path = path.parent.parent
    is_run = Path(name).expanduser().exists() and (path / RECORD_FILE).is_file() and (path / CONFIG_FILE).is_file()
    return path if is_run else None
