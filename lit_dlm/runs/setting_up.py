"""`fit`, `validate`, `test` and `predict`, as a LightningCLI."""

import copy
import json
import logging
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import yaml
from jsonargparse import Namespace
from jsonargparse.typing import NonNegativeFloat, PositiveInt
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_dlm.backbone.decoders.cpu import compact_for_decoding
from lit_dlm.callbacks.runtime.progress import Progress
from lit_dlm.callbacks.study import check_studies
from lit_dlm.config.arguments import Arguments
from lit_dlm.config.files import SUFFIXES, locate_config
from lit_dlm.config.help import shorten_help
from lit_dlm.config.parser import Parser, describe, register_methods
from lit_dlm.config.spelling import suggesting
from lit_dlm.console import print_figures
from lit_dlm.data.module import DataModule
from lit_dlm.data.readers.sources import check_names
from lit_dlm.errors import UserError, explain_out_of_memory, require
from lit_dlm.methods.base import Method
from lit_dlm.methods.loading import is_fast_in_bf16
from lit_dlm.program import program
from lit_dlm.runs.fitting import fit_in_run_folder
from lit_dlm.runs.folder import RunFolder
from lit_dlm.runs.job import connect, job, launched_by_another
from lit_dlm.runs.predicting import run_predict
from lit_dlm.runs.testing import run_test
from lit_dlm.storage.settings import import_class
from lit_dlm.storage.transformer_files import mapped_layers
from lit_dlm.training.distributed.signals import without_lightning_handlers
from lit_dlm.training.steps import check_precision, check_trainer, planned_steps
from lit_dlm.training.validation import validating_between_steps

log = logging.getLogger(__name__)

TRAINER_DEFAULTS = {
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}
SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class CLI(LightningCLI):
    """Runs the command in `args`. `before_training` gets the model if there turns out to be training to do."""

    model: Method
    datamodule: DataModule
    subcommand: str
    run_folder: RunFolder  # after `fit`
    figures: dict[str, float]  # after `validate` and `test`

    def __init__(self, args: list[str], before_training: Callable[[Method], None] | None = None) -> None:
        register_methods()
        self.arguments = Arguments.layered(args)
        self.before_training = before_training
        super().__init__(
            Method,
            DataModule,
            subclass_mode_model=True,
            args=self.arguments.argv,
            seed_everything_default=0,
            trainer_defaults=TRAINER_DEFAULTS,
            parser_class=Parser,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    @property
    def settings(self) -> Namespace:
        return self.config[self.subcommand]

    def resolved_config(self) -> str:
        return self._parser(self.subcommand).dump(self.settings, skip_unset=False)

    # Parsing

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        command = self.arguments.argv[0]
        return {
            command: LightningCLI.subcommands()[command]
            | {"ckpt_path", "return_predictions", "weights_only", "verbose"}
        }

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})
        parser.add_lightning_class_args(Method, "model", subclass_mode=True, required=False)
        # With `sub_configs` it would read the file that `data.train` names, and take its content for the value.
        parser.add_class_arguments(DataModule, "data", sub_configs=False)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A run folder, model folder, checkpoint or Hub name. Its settings are the defaults.",
        )
        parser.add_argument(
            "--trust_classes",
            type=bool,
            default=False,
            help="Let --ckpt_path import classes from outside lit_dlm.",
        )
        if "fit" in self.subcommands():
            parser.add_argument(
                "--checkpoint_minutes",
                type=NonNegativeFloat,
                default=15.0,
                help="Save a checkpoint at least this often, and after every validation. 0 saves every step.",
            )
        if "test" in self.subcommands():
            parser.add_argument("--seeds", type=PositiveInt, default=1, help="Answer everything under this many seeds.")
            parser.add_argument("--perplexity", type=bool, default=True, help="Also score the expected answers.")
            parser.add_argument("--reuse", type=bool, default=False, help="Show a stored result of the same test.")
            parser.add_argument("--output", type=str | None, help="The JSON file. By default in the run's `tests/`.")
        if "predict" in self.subcommands():
            parser.add_argument(
                "--output", type=str, default="predictions.jsonl", help="The file to write or continue."
            )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        own = self._parser(command := args[0])
        if {"-h", "--help"}.intersection(args):
            shorten_help(own, command)
        with suggesting(own):
            super().parse_arguments(parser, args)

    def _parse_ckpt_path(self) -> None:
        """Lightning would let a checkpoint override the command line. `Arguments` has put it underneath."""

    # Setting up

    def before_instantiate_classes(self) -> None:
        require(self.settings.get("model"), "There is no model: give --config or --ckpt_path.")
        for split in SPLITS[self.subcommand]:
            if name := self.settings.data[split]:
                check_names(name)  # A misspelt name should not wait for the model to load.
        init_args = self.settings.model.init_args
        if self.arguments.model_name is not None:
            init_args.backbone = self.arguments.model_name
        elif self.subcommand != "fit":
            log.warning(
                f"There is no --ckpt_path, so these are the weights that training starts from: {init_args.backbone}."
            )
        for key, value in list(init_args.items()):
            if isinstance(value, str) and value.endswith(SUFFIXES):
                command = ["fit", "--config", str(locate_config(value)), *self._on_these_devices()]
                init_args[key] = str(CLI(command, partial(self._rehearse, key, value)).run_folder.path)
                self._set_seed()

    def _on_these_devices(self) -> list[str]:
        """Flags for an earlier run. The job has one set of processes, whatever that run's config asks for."""
        trainer = yaml.safe_load(self.resolved_config())["trainer"] | {"devices": self._devices()}
        keys = ["accelerator", "devices", "num_nodes"] + ["strategy"] * (trainer["strategy"] != "auto")
        texts = {key: trainer[key] if isinstance(trainer[key], str) else json.dumps(trainer[key]) for key in keys}
        return [part for key, text in texts.items() for part in (f"--trainer.{key}", text)]

    def _devices(self) -> Any:
        devices, decodes = self.settings.trainer.devices, self.subcommand in ("test", "predict")
        return 1 if decodes and devices == "auto" and not launched_by_another() else devices

    def instantiate_classes(self) -> None:
        try:
            with (
                explain_out_of_memory("loading the model", "its size (model.backbone)"),
                mapped_layers() if self.subcommand in ("fit", "validate") else nullcontext(),
            ):
                super().instantiate_classes()
        except (ValueError, MisconfigurationException) as error:
            raise _own_cause(error) or UserError(describe(str(error))) from error
        self.datamodule.attach(self.model.codec, self.model.context_length, int(self.settings.seed_everything))
        stage = "val" if self.subcommand == "validate" else self.subcommand
        require(
            self.settings.trainer.get(f"limit_{stage}_batches") != 0, f"trainer.limit_{stage}_batches must not be 0."
        )
        if self.subcommand == "fit":
            check_trainer(self.trainer)
            self.datamodule.load_training_data()
            planned_steps(self.trainer, self.datamodule)
            self.model.prepare_for(self.datamodule)
            check_studies(self.trainer, self.model, self.datamodule)

    def _rehearse(self, key: str, config: str, untrained: Method) -> None:
        """Set up on the earlier run's untrained model, so that a mistake here costs no training there."""
        with tempfile.TemporaryDirectory() as folder:
            untrained.save(folder)
            self.settings.model.init_args[key] = folder
            self.instantiate_classes()
        if self.before_training is not None:
            self.before_training(self.model)
        log.info(f"model.{key} is the run of {config}, which has not finished: training that first.")

    def instantiate_trainer(self, **overrides: Any) -> Trainer:
        # A strategy serves one Trainer only, and a Trainer adds callbacks of its own to the list that it is given.
        strategy = copy.deepcopy(self.config_init[self.subcommand].trainer.strategy)
        settings = {"strategy": strategy, "callbacks": self._configured_callbacks(), **overrides}
        try:
            return validating_between_steps(without_lightning_handlers(super().instantiate_trainer(**settings)))
        except (TypeError, ModuleNotFoundError) as error:
            raise UserError(f"The trainer's settings are refused: {error}") from error
        except RuntimeError as error:
            if "SLURM" not in str(error):
                raise
            raise UserError(str(error)) from error

    def _configured_callbacks(self) -> list[Callback]:
        given = self.config_init[self.subcommand].trainer.callbacks or []
        return [*given] if isinstance(given, list) else [given]

    def make_trainer(self, callbacks: list[Callback], **overrides: Any) -> Trainer:
        configured = self.config_init[self.subcommand].trainer
        callbacks = [*self._configured_callbacks(), *callbacks]
        if configured.enable_progress_bar is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(Progress())
        self.trainer = self.instantiate_trainer(callbacks=callbacks, **{"precision": self.precision(), **overrides})
        return self.trainer

    def default_precision(self) -> str:
        return "bf16-mixed" if is_fast_in_bf16(self.trainer.strategy.root_device.type) else "32-true"

    def precision(self) -> str:
        return self.default_precision() if self.settings.trainer.precision is None else self.trainer.precision

    def decoding_trainer(self, callbacks: list[Callback]) -> Trainer:
        # Lightning's own "true" precisions would round the rotary frequencies too.
        dtypes = {"bf16": torch.bfloat16, "16": torch.float16, "32": torch.float32}
        bits = self.precision().partition("-")[0]
        require(bits in dtypes, f"trainer.precision must have 32, bf16 or 16 bits, not {bits}.")
        self.model.backbone.cast_weights(dtypes[bits])
        # Every rank decodes with a whole model of its own, whatever training used.
        settings = {"precision": "32-true", "devices": self._devices(), "strategy": "auto"}
        trainer = self.make_trainer(callbacks, logger=False, **settings)
        if trainer.strategy.root_device.type == "cpu":
            compact_for_decoding(self.model.backbone.transformer)
        return trainer

    def _chosen_logger(self) -> Any:
        return self.config_init[self.subcommand].trainer.logger or False

    # The commands

    def fit(self, **_: Any) -> None:
        connect(self.trainer)
        fit_in_run_folder(self)

    def validate(self, **_: Any) -> None:
        check_precision(self.trainer)
        trainer = self.make_trainer([], logger=self._chosen_logger())
        connect(trainer)
        with explain_out_of_memory("validating", "data.batch_size or data.max_length"):
            trainer.validate(self.model, self.datamodule, verbose=False)
        self.figures = {name: float(value) for name, value in trainer.callback_metrics.items()}
        print_figures(self.figures)
        log.info(f"Nothing is stored. Next: {program()} test --ckpt_path {self.model.backbone_name} --data.test FILE")

    def test(self, **_: Any) -> None:
        connect(trainer := self.decoding_trainer([]))
        self.figures = run_test(self, trainer)

    def predict(self, **_: Any) -> None:
        run_predict(self)


class Parsed(CLI):
    """The settings that a command would have with these arguments. Nothing is loaded, built or run."""

    def before_instantiate_classes(self) -> None:
        require(self.settings.get("model"), "There is no model: give --config or --ckpt_path.")

    def instantiate_classes(self) -> None:
        pass

    def model_names(self) -> list[str]:
        """The models that the method opens. The first is the one that reads the data."""
        method: Any = import_class(self.settings.model.class_path, trust_classes=True)
        given = {
            **vars(self.settings.model.init_args),
            **({"backbone": name} if (name := self.arguments.model_name) else {}),
        }
        names = [given[key] for key in method.model_settings if given.get(key)]
        require(names, "There is no model: set model.backbone.")
        return names

    def data_module(self) -> DataModule:
        """It checks its settings, and reads nothing."""
        return DataModule(**{key: value for key, value in self.settings.data.as_dict().items() if key[:2] != "__"})

    def _run_subcommand(self, subcommand: str) -> None:
        pass


class Loaded(CLI):
    """The model as `test` would set it up with these arguments, on its device. Nothing is run."""

    def __init__(self, args: list[str]) -> None:
        super().__init__(["test", *args])

    def before_instantiate_classes(self) -> None:
        self.settings.data.test = None  # The run's own need not be on this machine.
        super().before_instantiate_classes()

    def _run_subcommand(self, subcommand: str) -> None:
        trainer = self.decoding_trainer([])
        require(trainer.world_size == 1, "This uses one device: give --trainer.devices 1 --trainer.num_nodes 1.")
        self.model.to(trainer.strategy.root_device).eval()


def main(args: list[str]) -> None:
    with job():
        CLI(args)


def _own_cause(error: BaseException | None) -> UserError | None:
    """jsonargparse wraps what a constructor raises."""
    while error is not None and not isinstance(error, UserError):
        error = error.__cause__
    return error
