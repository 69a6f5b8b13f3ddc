"""From parsed settings to a model, its data and Trainers, with the runs that the model starts from trained first."""

import json
import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer, seed_everything

from lit_dlm.backbone.decoders.cpu import compact_for_decoding
from lit_dlm.backbone.families import for_decoding
from lit_dlm.config.arguments import run_folder_of
from lit_dlm.config.files import SUFFIXES, default_run_folder, locate_config
from lit_dlm.config.parsed import Parsed
from lit_dlm.data.module import DataModule
from lit_dlm.data.readers.sources import check_names
from lit_dlm.errors import explain_out_of_memory, require
from lit_dlm.methods.base import Method
from lit_dlm.runs.fitting import Training, prepare_training
from lit_dlm.runs.folder import RunFolder
from lit_dlm.runs.job import launched_by_another
from lit_dlm.runs.trainers import Trainers
from lit_dlm.storage.transformer_files import mapped_layers

log = logging.getLogger(__name__)

SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}

#: Gets an untrained model, just before the training of a run that it needs.
Rehearsal = Callable[[Method], None]


@dataclass(frozen=True)
class SetUp:
    parsed: Parsed
    model: Method
    data: DataModule
    trainers: Trainers

    def training(self) -> Training:
        config = self.parsed.resolved() | {"ckpt_path": None}
        return Training(self.model, self.data, self.trainers, config, _run_folder(self.parsed))

    def decoding_trainer(self, callbacks: Sequence[Callback] = ()) -> Trainer:
        """Casts the model to the precision that the settings ask for, and makes a Trainer that leaves it so."""
        # Lightning's own "true" precisions would round the rotary frequencies too.
        dtypes = {"bf16": torch.bfloat16, "16": torch.float16, "32": torch.float32}
        bits = self.trainers.precision.partition("-")[0]
        require(bits in dtypes, f"trainer.precision must have 32, bf16 or 16 bits, not {bits}.")
        self.model.backbone.cast_weights(dtypes[bits])
        # Every rank decodes with a whole model of its own, whatever training used.
        settings = {"precision": "32-true", "devices": _devices(self.parsed), "strategy": "auto"}
        trainer = self.trainers.make(callbacks, logger=False, **settings)
        if trainer.strategy.root_device.type == "cpu":
            compact_for_decoding(self.model.backbone.transformer)
        return trainer


def set_up(parsed: Parsed, rehearsal: Rehearsal | None = None) -> SetUp:
    for split in SPLITS[parsed.command]:
        if name := parsed.settings.data[split]:
            check_names(name)  # A misspelt name should not wait for the model to load.
    init_args = parsed.settings.model.init_args
    if parsed.arguments.model_name is not None:
        init_args.backbone = parsed.arguments.model_name
    elif parsed.command != "fit":
        log.warning(
            f"There is no --ckpt_path, so these are the weights that training starts from: {init_args.backbone}."
        )
    _seed(parsed)
    for key, name in list(init_args.items()):
        if isinstance(name, str) and name.endswith(SUFFIXES):
            rehearse = partial(_rehearse, parsed, key, name, rehearsal)
            earlier = Parsed(["fit", "--config", str(locate_config(name)), *_on_the_same_devices(parsed)])
            init_args[key] = str(set_up(earlier, rehearse).training().as_parent(rehearse).path)
            _seed(parsed)
    return _build(parsed)


def set_up_on_device(args: list[str]) -> SetUp:
    """The model as `test` would set it up with these arguments, ready to decode on one device."""
    parsed = Parsed(["test", *args])
    parsed.settings.data.test = None  # The run's own need not be on this machine.
    ready = set_up(parsed)
    trainer = ready.decoding_trainer()
    require(trainer.world_size == 1, "This uses one device: give --trainer.devices 1 --trainer.num_nodes 1.")
    ready.model.to(trainer.strategy.root_device).eval()
    return ready


def _build(parsed: Parsed) -> SetUp:
    with (
        explain_out_of_memory("loading the model", "its size (model.backbone)"),
        mapped_layers() if parsed.command in ("fit", "validate") else for_decoding(),
    ):
        built = parsed.instantiate()
    model, data, trainers = built.model, built.data, Trainers(dict(vars(built.trainer)))
    data.attach(model.codec, model.context_length, int(built.seed_everything), branches=model.reads_branches)
    limit = f"limit_{'val' if parsed.command == 'validate' else parsed.command}_batches"
    require(trainers.settings.get(limit) != 0, f"trainer.{limit} must not be 0.")
    data.read_as_first_released(is_of_first_release(parsed))
    if parsed.command == "fit":
        prepare_training(model, data, trainers.plain)
    return SetUp(parsed, model, data, trainers)


def is_of_first_release(parsed: Parsed) -> bool:
    """Whether the run to validate is. For `fit` it is a guess, which spares such a run the tokenising of its data."""
    if parsed.command == "fit":
        return bool(RunFolder.first_released(_run_folder(parsed), named=True))
    run = run_folder_of(parsed.arguments.model_name or "") if parsed.command == "validate" else None
    return bool(run and RunFolder.first_released(run, named=True))


def _run_folder(parsed: Parsed) -> Path:
    configs, method = parsed.arguments.configs, parsed.settings.model.class_path.rpartition(".")[2]
    default = default_run_folder(configs[0]) if configs else Path("runs") / method
    return Path(parsed.settings.trainer.default_root_dir or default)


def _seed(parsed: Parsed) -> None:
    if (seed := parsed.settings.seed_everything) is not False:
        parsed.settings.seed_everything = seed_everything(None if seed is True else seed, workers=True)


def _rehearse(parsed: Parsed, key: str, config: str, later: Rehearsal | None, untrained: Method) -> None:
    """Set up on the earlier run's untrained model, so that a mistake here costs no training there."""
    with tempfile.TemporaryDirectory() as folder:
        untrained.save(folder)
        parsed.settings.model.init_args[key] = folder
        model = _build(parsed).model
    if later is not None:
        later(model)
    log.info(f"model.{key} is the run of {config}, which has not finished: training that first.")


def _on_the_same_devices(parsed: Parsed) -> list[str]:
    """Flags for an earlier run. The job has one set of processes, whatever that run's config asks for."""
    trainer = parsed.resolved()["trainer"] | {"devices": _devices(parsed)}
    keys = ["accelerator", "devices", "num_nodes"] + ["strategy"] * (trainer["strategy"] != "auto")
    return [
        f"--trainer.{key}={trainer[key] if isinstance(trainer[key], str) else json.dumps(trainer[key])}" for key in keys
    ]


def _devices(parsed: Parsed) -> Any:
    devices, decodes = parsed.settings.trainer.devices, parsed.command in ("test", "predict")
    return 1 if decodes and devices == "auto" and not launched_by_another() else devices
