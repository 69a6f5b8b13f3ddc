"""The parser of the flags that a command has of its own."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from typing import Any, NoReturn

from lit_dlm.errors import UserError, did_you_mean
from lit_dlm.program import program


class Flags(ArgumentParser):
    """Its errors are one line, and it takes no abbreviations, which a later flag could make ambiguous."""

    def __init__(self, command: str, description: str | None, **options: Any) -> None:
        super().__init__(prog=program(command), description=description, allow_abbrev=False, **options)

    def read(self, args: Sequence[str]) -> Namespace:
        options, unknown = self.parse_known_args(args)
        if unknown:
            self.refuse(unknown[0])
        return options

    def refuse(self, argument: str, advice: str = "See --help.") -> NoReturn:
        flag = argument.partition("=")[0]
        raise UserError(f"Unknown argument {flag}.{did_you_mean(flag, self._option_string_actions, advice)}")

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ArgumentTypeError(f"must be true or false, not {text!r}")
    return text.lower() == "true"
