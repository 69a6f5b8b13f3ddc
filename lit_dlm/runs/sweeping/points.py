"""From settings to the runs that they need, each checked without training."""

import inspect
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml

from lit_dlm.config.arguments import trust_flags
from lit_dlm.config.parsed import Parsed
from lit_dlm.data.module import DataModule
from lit_dlm.digests import digest
from lit_dlm.errors import UserError, require
from lit_dlm.evaluation.results import RESULTS_FILE
from lit_dlm.methods.base import Method
from lit_dlm.runs.setting_up import set_up
from lit_dlm.runs.sweeping.file import Setting
from lit_dlm.storage.settings import SAVED_IF_CHANGED, arguments_of, classes_in, from_json, import_class, to_json

FREE_TRAINER_SETTINGS = ("default_root_dir", "enable_progress_bar")
TEST_DATA = ("test", "fields", "encoding", "limit", "samples", "replay")


@dataclass
class Point:
    """One training under one seed, and the settings that differ only in how they decode its model."""

    folder: Path  # named by what is trained, so that every sweep finds it
    seed: int
    devices: int  # GPUs, or 0 on the CPU
    test_data: dict[str, Any]  # the base's settings that bear on `test`
    trust: list[str]  # the flag, if the config itself names a class from outside lit_dlm
    config: dict[str, Any]  # resolved
    settings: list[Setting] = field(default_factory=list)

    def fit_command(self) -> list[str]:
        own = f"--seed_everything={self.seed}", f"--trainer.default_root_dir={self.folder}"
        return ["fit", *self.settings[0].training, *own]

    def test_command(self, setting: Setting, *, reuse: bool) -> list[str]:
        own = f"--seed_everything={self.seed}", f"--output={self.results(setting)}", f"--reuse={json.dumps(reuse)}"
        device = f"--trainer.accelerator={'auto' if self.devices else 'cpu'}"
        model = f"--ckpt_path={self.folder}", *self.trust
        return ["test", *model, device, f"--data={json.dumps(self.test_data)}", *setting.decoding, *own]

    def results(self, setting: Setting) -> Path:
        return self.folder / "tests" / digest(setting.decoding, 8) / RESULTS_FILE


def plan_points(settings: Iterable[Setting], seeds: Sequence[int], home: Path) -> list[Point]:
    points: dict[Path, Point] = {}
    configs: dict[tuple[str, ...], dict[str, Any]] = {}
    for setting in settings:
        require(
            not re.search(r"\b__main__\.(?!py\b)", " ".join([*setting.training, *setting.decoding])),
            f"At {setting}: a run's process cannot import a class of this script or notebook. Put it in a module.",
        )
        if setting.training not in configs:
            with blame(setting):
                configs[setting.training] = Parsed(["fit", *setting.training]).resolved()
        config = configs[setting.training]
        name = f"{config['model']['class_path'].rpartition('.')[2]}-{digest(_what_is_trained(config), 8)}"
        test_data = {key: config["data"][key] for key in TEST_DATA}
        for seed in seeds:
            folder = home / f"{name}-seed{seed}"
            point = Point(folder, seed, _gpus(config["trainer"]), test_data, trust_flags(config["model"]), config)
            points.setdefault(folder, point).settings.append(setting)
    return list(points.values())


def check(point: Point) -> None:
    """Build the model and the data as `fit` will, and each sampler and its questions as `test` will."""
    with blame(point.settings[0]):
        # On more devices, looking for an earlier run would start this whole command again as their ranks.
        model = _rehearse([*point.fit_command(), "--trainer.devices=1", "--trainer.num_nodes=1"])
    with tempfile.TemporaryDirectory() as folder:
        # In place of the run folder, which does not exist yet.
        stored = Path(folder, "stored.yaml")
        stored.write_text(yaml.safe_dump({"model": model.settings(), "data": point.test_data}))
        readable = []
        for setting in point.settings:
            with blame(setting):
                config = Parsed(["test", f"--config={stored}", *setting.decoding]).resolved()
                require(config["data"]["test"], "there is no test data: set data.test.")
                if config["data"] not in readable:
                    (data := DataModule(**config["data"])).attach(model.codec, model.context_length, point.seed)
                    data.prompts("test")
                    readable.append(config["data"])
                model.stepper(from_json(config["model"]["init_args"]["sampler"], trust_classes=True))


@contextmanager
def blame(setting: Setting) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"At {setting}: {error}") from error


class _Ready(Exception):
    """An earlier run would have to be trained now. The model stands on that run's untrained weights."""


def _rehearse(command: list[str]) -> Method:
    def stop(model: Method) -> NoReturn:
        raise _Ready(model)

    try:
        return set_up(Parsed(command), rehearsal=stop).model
    except _Ready as ready:
        return ready.args[0]


def _what_is_trained(config: dict[str, Any]) -> Any:
    """With the base's sampler and test data, which the run hands on to `test`."""
    trainer = {key: value for key, value in config["trainer"].items() if key not in FREE_TRAINER_SETTINGS}
    return [_as_first_released(_without_newer_defaults(config["model"])), config["data"], trainer]


def _without_newer_defaults(value: Any, cls: Any = None) -> Any:
    """A config's part, without the settings that stored sweeps lack. `cls` is its class, unless it names one."""
    if not isinstance(value, dict):
        return value
    if "class_path" in value and "init_args" in value:
        cls = import_class(value["class_path"], trust_classes=True)
        return {**value, "init_args": _without_newer_defaults(value["init_args"], cls)}
    if cls is None or "class_path" in value:
        return value
    newer, annotations = _newer_defaults(cls), arguments_of(cls)
    return {
        name: _without_newer_defaults(item, next(iter(classes_in(annotations.get(name))), None))
        for name, item in value.items()
        if name not in newer or item != to_json(newer[name])
    }


def _newer_defaults(cls: Any) -> dict[str, Any]:
    if is_dataclass(cls):
        newer = (one for one in fields(cls) if one.metadata == SAVED_IF_CHANGED)
        return {one.name: one.default for one in newer if not is_dataclass(one.default)}  # a schedule: see below
    return {
        name: parameter.default
        for base in cls.__mro__
        if issubclass(base, Method)
        for name, parameter in inspect.signature(base.__init__).parameters.items()
        if name in cls.saved_if_changed
    }


def _as_first_released(model: dict[str, Any]) -> dict[str, Any]:
    """Stored sweeps are named by configs in which the optimiser was AdamW's settings alone, under a cosine."""
    optimizer = model["init_args"].get("optimizer") or {}
    settings = dict(optimizer.get("init_args", {}))
    schedule = settings.pop("schedule", {}).get("class_path")
    if (optimizer.get("class_path"), schedule) != ("lit_dlm.AdamW", "lit_dlm.Cosine"):
        return model
    return {**model, "init_args": {**model["init_args"], "optimizer": settings}}


def _gpus(trainer: dict[str, Any]) -> int:
    if trainer["accelerator"] == "cpu":
        return 0
    devices = trainer["devices"]
    return len(devices) if isinstance(devices, list) else max(1, int(devices)) if str(devices).isdigit() else 1
