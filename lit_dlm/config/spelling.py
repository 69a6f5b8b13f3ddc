"""From a parser's complaint about a name to the name that was meant."""

import inspect
import re
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lit_dlm.errors import UserError, did_you_mean
from lit_dlm.methods.base import Method
from lit_dlm.storage.settings import arguments_of, classes_in

_UNKNOWN_KEY = re.compile(
    r"(?:(?P<section>[\w.]+): )?"
    r"(?:Option '|Group '(?P<group>[\w.]+)' does not accept option '|unrecognized arguments: --)(?P<key>[\w.-]+)"
)
_UNKNOWN_CLASS = re.compile(r"(?P<key>[\w.]+): Expected a dot import path string: (?P<name>\S+)")


@contextmanager
def suggesting(parser: ArgumentParser) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(_respelt(str(error), [action.dest for action in parser._actions])) from error


def _respelt(message: str, flags: list[str]) -> str:
    """`flags` are the parser's own keys. Those below `model` depend on the classes that are chosen."""
    owners, choices = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for key, cls in dict.fromkeys(_classes("model", Method) if "model" in flags else ()):
        choices[key].append(cls.__name__)
        for name in arguments_of(cls):
            owners[f"{key}.{name}"].append(cls.__name__)
    if found := _UNKNOWN_CLASS.search(message):
        names = choices[found["key"]]
        others = f"Choose from {', '.join(names)}, or give an import path." if names else "Give its import path."
        return f"{found['key']}: there is no class {found['name']}.{did_you_mean(found['name'], names, others)}"
    if not (found := _UNKNOWN_KEY.search(message)):
        return message
    key = ".".join(filter(None, found.groups())).replace(".init_args", "")
    if key in owners:
        section = key.rpartition(".")[0]
        return f"{key} is a setting of {' and '.join(owners[key])}, and {section} is another class here."
    return f"There is no setting {key}.{did_you_mean(key, [*flags, *owners], 'See --help.')}"


def _classes(key: str, base: Any) -> Iterator[tuple[str, type]]:
    """The classes that can stand at this key, and at those below it."""
    if not inspect.isabstract(base):
        yield key, base
        for name, annotation in arguments_of(base).items():
            for part in classes_in(annotation):
                yield from _classes(f"{key}.{name}", part)
    for cls in base.__subclasses__():
        yield from _classes(key, cls)
