"""Lightning's argument parser, with errors of one line."""

import importlib
import pkgutil
import re
from typing import Any, NoReturn

import jsonargparse
from lightning.pytorch.cli import LightningArgumentParser

import lit_dlm.methods
from lit_dlm.errors import UserError

_NOISE = re.compile(
    r"Parser key|Does not validate|Subtypes:|Errors:|Problem with given|Expected a <class 'NoneType'>|Given value"
    r"|Expected a path but|Problem in default config|Validation failed:$"
)


class Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        # Configs and checkpoints are found by their whole flags, and a later setting could make a short one ambiguous.
        super().__init__(*args, **{**options, "allow_abbrev": False})

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(describe(message)) from ex


def describe(message: str) -> str:
    """The key and the cause in one of jsonargparse's trees of errors."""
    keys = re.findall(r'Parser key "([^"]+)"', message)
    lines = [line.strip(" -") for line in message.splitlines()]
    causes = [line for line in lines if line and not _NOISE.match(line)]
    cause = re.sub(r"an? <class '([\w.]+)'>", r"\1", causes[-1] if causes else message)
    # A nested parser has been through here already, and has put its own keys in front.
    joint = "." if re.match(r"[\w.]+: ", cause) else ": "
    return f"{'.'.join(keys)}{joint}{cause}" if keys else cause


def register_methods() -> None:
    """Import every method, so that its classes can be named without their package.

    jsonargparse takes a dataclass for a closed set of settings. Those with subclasses are rules to choose among.
    """
    for package in pkgutil.iter_modules(lit_dlm.methods.__path__):
        if package.ispkg and package.name != "shared":
            module = importlib.import_module(f"lit_dlm.methods.{package.name}")
            bases: set[Any] = {base for name in module.__all__ for base in getattr(module, name).__mro__[1:]}
            jsonargparse.set_parsing_settings(
                subclasses_enabled=[base for base in bases if hasattr(base, "__dataclass_fields__")]
            )
