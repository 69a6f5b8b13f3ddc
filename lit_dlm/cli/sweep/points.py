"""From settings to the runs that they need, each checked without training."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import yaml

from lit_dlm.cli.commands import CLI, Parsed
from lit_dlm.cli.sweep.file import Setting
from lit_dlm.data.module import DataModule
from lit_dlm.data.sources import check_names
from lit_dlm.digests import digest
from lit_dlm.errors import UserError, require
from lit_dlm.evaluation.results import RESULTS_FILE
from lit_dlm.methods.base import Method
from lit_dlm.storage.settings import check_classes, from_json

FREE_TRAINER_SETTINGS = ("default_root_dir", "enable_progress_bar")


@dataclass
class Point:
    """One training under one seed, and the settings that differ only in how they decode its model."""

    folder: Path  # named by what is trained, so that every sweep finds it
    seed: int
    devices: int  # GPUs, or 0 on the CPU
    test_data: str | None
    trusts_classes: bool  # as the config itself names one from outside lit_dlm
    settings: list[Setting] = field(default_factory=list)

    def fit_command(self) -> list[str]:
        own = f"--seed_everything={self.seed}", f"--trainer.default_root_dir={self.folder}"
        return ["fit", *self.settings[0].training, *own]

    def test_command(self, setting: Setting) -> list[str]:
        own = f"--seed_everything={self.seed}", f"--output={self.results(setting)}", "--reuse=true"
        device = f"--trainer.accelerator={'auto' if self.devices else 'cpu'}"
        model = f"--ckpt_path={self.folder}", f"--trust_classes={str(self.trusts_classes).lower()}"
        return ["test", *model, device, *setting.decoding, *own]

    def results(self, setting: Setting) -> Path:
        return self.folder / "tests" / digest(setting.decoding, 8) / RESULTS_FILE


def plan_points(settings: Iterable[Setting], seeds: Sequence[int], home: Path) -> list[Point]:
    points: dict[Path, Point] = {}
    configs: dict[tuple[str, ...], dict[str, Any]] = {}
    for setting in settings:
        if setting.training not in configs:
            with blame(setting):
                configs[setting.training] = yaml.safe_load(Parsed(["fit", *setting.training]).resolved_config())
        config = configs[setting.training]
        name = f"{config['model']['class_path'].rpartition('.')[2]}-{digest(_what_is_trained(config), 8)}"
        for seed in seeds:
            folder = home / f"{name}-seed{seed}"
            point = Point(folder, seed, _gpus(config["trainer"]), config["data"]["test"], _is_foreign(config["model"]))
            points.setdefault(folder, point).settings.append(setting)
    return list(points.values())


def check(point: Point) -> None:
    """Build the model and the data as `fit` will, and each sampler as `test` will."""
    with blame(point.settings[0]):
        model = _rehearse(point.fit_command())
    with tempfile.TemporaryDirectory() as folder:
        # In place of the run folder, which does not exist yet.
        stored = Path(folder, "stored.yaml")
        stored.write_text(yaml.safe_dump({"model": model.settings(), "data": {"test": point.test_data}}))
        for setting in point.settings:
            with blame(setting):
                config = yaml.safe_load(Parsed(["test", f"--config={stored}", *setting.decoding]).resolved_config())
                require(config["data"]["test"], "there is no test data: set data.test.")
                check_names(config["data"]["test"])
                DataModule(**config["data"])
                model.stepper(from_json(config["model"]["init_args"]["sampler"], trust_classes=True))


@contextmanager
def blame(setting: Setting) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"At {setting}: {error}") from error


class _SetUp(CLI):
    def _run_subcommand(self, subcommand: str) -> None:
        pass


class _Ready(Exception):
    """An earlier run would have to be trained now. The model stands on that run's untrained weights."""


def _rehearse(command: list[str]) -> Method:
    def stop(model: Method) -> NoReturn:
        raise _Ready(model)

    try:
        return _SetUp(command, before_training=stop).model
    except _Ready as ready:
        return ready.args[0]


def _what_is_trained(config: dict[str, Any]) -> Any:
    """With the base's sampler and test data, which the run hands on to `test`."""
    trainer = {key: value for key, value in config["trainer"].items() if key not in FREE_TRAINER_SETTINGS}
    return [config["model"], config["data"], trainer]


def _is_foreign(model: dict[str, Any]) -> bool:
    try:
        check_classes(model, trust_classes=False)
    except UserError:
        return True
    return False


def _gpus(trainer: dict[str, Any]) -> int:
    if trainer["accelerator"] == "cpu":
        return 0
    devices = trainer["devices"]
    return len(devices) if isinstance(devices, list) else max(1, int(devices)) if str(devices).isdigit() else 1
