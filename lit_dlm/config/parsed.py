"""The settings of `fit`, `validate`, `test` and `predict`: a LightningCLI's, parsed with nothing loaded or run."""

from typing import Any

import lightning
import yaml
from jsonargparse import Namespace, set_parsing_settings
from jsonargparse.typing import NonNegativeFloat, PositiveInt
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lit_dlm.config.arguments import Arguments
from lit_dlm.config.help import shorten_help
from lit_dlm.config.parser import Parser, describe, register_methods
from lit_dlm.config.spelling import suggesting
from lit_dlm.data.module import DataModule
from lit_dlm.errors import UserError, require
from lit_dlm.methods.base import Method
from lit_dlm.storage.settings import import_class
from lit_dlm.training.optimizer import Optimizer
from lit_dlm.training.schedules import Schedule

TRAINER_DEFAULTS = {
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}
CHECKPOINT_MINUTES = 15.0


class Parsed:
    """`args` start with the command's name."""

    def __init__(self, args: list[str]) -> None:
        register_methods()
        set_parsing_settings(subclasses_enabled=[Optimizer, Schedule])
        self.arguments = Arguments.layered(args)
        self.command, *flags = self.arguments.argv
        self._parser = _parser_of(self.command)
        if {"-h", "--help"}.intersection(flags):
            shorten_help(self._parser, self.command)
        with suggesting(self._parser):
            self.settings: Namespace = self._parser.parse_args(flags)
        require(self.settings.get("model"), "There is no model: give --config or --ckpt_path.")

    def resolved(self) -> dict[str, Any]:
        """Every setting as a plain value, as a config file would give it."""
        return yaml.safe_load(self._parser.dump(self.settings, skip_unset=False))

    def instantiate(self) -> Namespace:
        """The settings with their objects built: the model, the data, and those among the Trainer's arguments."""
        try:
            return self._parser.instantiate(self.settings)
        except (ValueError, MisconfigurationException) as error:
            raise _own_cause(error) or UserError(describe(str(error))) from error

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


def _parser_of(command: str) -> Parser:
    parser = Parser(dump_header=[f"lightning.pytorch=={lightning.__version__}"])
    add = parser.add_argument
    add("-c", "--config", action="config", help="A YAML file, or a bundled config such as tiny/block_dlm.")
    add("--seed_everything", type=bool | int, default=0, help="The seed of new weights, data order and noise.")
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})
    # A tokenizer goes with a loaded model, which only Python can give.
    parser.add_subclass_arguments(Method, "model", fail_untyped=False, skip={"tokenizer"})
    # With `sub_configs` it would read the file that `data.train` names, and take its content for the value.
    parser.add_class_arguments(DataModule, "data", sub_configs=False)
    add(
        "--ckpt_path",
        type=str | None,
        help="A run folder, model folder, checkpoint or Hub name. Its settings are the defaults.",
    )
    add("--trust_classes", type=bool, default=False, help="Let --ckpt_path import classes from outside lit_dlm.")
    if command == "fit":
        add(
            "--checkpoint_minutes",
            type=NonNegativeFloat,
            default=CHECKPOINT_MINUTES,
            help="Save a checkpoint at least this often, and after every validation. 0 saves every step.",
        )
    if command == "test":
        add("--seeds", type=PositiveInt, default=1, help="Answer everything under this many seeds.")
        add("--perplexity", type=bool, default=True, help="Also score the expected answers.")
        add("--reuse", type=bool, default=False, help="Show a stored result of the same test.")
        add("--output", type=str | None, help="The JSON file. By default in the run's `tests/`.")
    if command == "predict":
        add("--output", type=str, default="predictions.jsonl", help="The file to write or continue.")
    return parser


def _own_cause(error: BaseException | None) -> UserError | None:
    """jsonargparse wraps what a constructor raises."""
    while error is not None and not isinstance(error, UserError):
        error = error.__cause__
    return error
