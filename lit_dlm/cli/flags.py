"""The parser of the flags that a command has of its own."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from typing import Any, NoReturn

from lit_dlm.errors import UserError, did_you_mean, require
from lit_dlm.program import program

MODEL_FLAGS = ("--model", "--trainer", "--config", "--seed_everything", "--trust_classes")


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


def split_model_flags(
    args: Sequence[str], own_flags: Sequence[str], switches: Sequence[str]
) -> tuple[list[str], list[str], list[str]]:
    """A command's own flags, its positional arguments, and the model's flags. An unknown flag is the sampler's.

    argparse cannot know that a flag which it has not heard of takes a value, and would make that positional.
    """
    own, positional, others, remaining = list[str](), list[str](), list[str](), iter(args)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        if argument == "--":
            positional += remaining
        elif argument in (*switches, "-h", "--help"):
            own.append(argument)
        elif flag.startswith("--"):
            value = value if equals else next(remaining, "")
            require(value, f"{flag} needs a value.")
            flag = flag if flag.startswith((*own_flags, *MODEL_FLAGS)) else f"--model.sampler.{flag[2:]}"
            (own if flag in own_flags else others).append(f"{flag}={value}")
        else:
            positional.append(argument)
    return own, positional, others


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ArgumentTypeError(f"must be true or false, not {text!r}")
    return text.lower() == "true"
