"""Replacing a setting by its dotted name, with a value as it comes from YAML."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from jsonargparse import ArgumentError, ArgumentParser

from lit_dlm.errors import UserError, did_you_mean, require
from lit_dlm.methods.base import Method
from lit_dlm.training.distributed.sharding import own_class


def check_changeable(module: Method, setting: str) -> None:
    """Refuse a setting, by its dotted name below `model`, that the module lacks or cannot change in training."""
    method, known = own_class(module).__name__, ["backbone"]
    for name in module.setting_names():
        known += [name, *(f"{name}.{below}" for below in _names_in(getattr(module, name)))]
    changeable = [name for name in known if any(f"{name}.".startswith(f"{free}.") for free in module.changeable)]
    choices = f"These can change: {', '.join(changeable)}."
    require(setting in known, f"{method} has no setting {setting!r}.{did_you_mean(setting, known, choices)}")
    require(setting.partition(".")[0] != "sampler", f"{setting} plays no part in training: list its values in decode.")
    require(
        setting in changeable,
        f"{method}'s {setting} cannot change during training: set model.{setting}, or sweep over it. {choices}",
    )


def change_setting(module: Method, setting: str, value: Any) -> None:
    """Give a setting, by its dotted name below `model`, a value as a config would write it."""
    name, _, below = setting.partition(".")
    if below:
        module.change(name, replaced(getattr(module, name), {below: value}))
        return
    signatures = (inspect.signature(base.__init__) for base in own_class(module).__mro__ if issubclass(base, Method))
    hint = next(signature.parameters[name].annotation for signature in signatures if name in signature.parameters)
    module.change(name, _as_type(hint, value, name))


def replaced(settings: Any, changes: Mapping[str, Any]) -> Any:
    """A copy of a dataclass, which checks itself."""
    known, hints = list(_names_in(settings)), get_type_hints(type(settings))
    new: dict[str, Any] = {}
    for key, value in changes.items():
        advice = did_you_mean(key, known, f"It has: {', '.join(known) or 'none'}.")
        require(key in known, f"{type(settings).__name__} has no setting {key!r}.{advice}")
        name, _, below = key.partition(".")
        inner = new.get(name, getattr(settings, name))
        new[name] = replaced(inner, {below: value}) if below else _as_type(hints[name], value, name)
    return replace(settings, **new)


def label(value: Any) -> str:
    """For a tag or a legend."""
    if is_dataclass(value):
        return repr(value).removesuffix("()")
    return str(value)


def _names_in(settings: Any) -> Iterator[str]:
    for field in fields(settings) if is_dataclass(settings) else ():
        yield field.name
        yield from (f"{field.name}.{below}" for below in _names_in(getattr(settings, field.name)))


def _as_type(hint: Any, value: Any, name: str) -> Any:
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    if value is None and NoneType in options:
        return None
    expected: list[str] = []
    for option in options:
        if is_dataclass(option):
            # Not left to the parser, which would import whatever class a stored config names in a string.
            rules = {rule.__name__: rule for rule in _with_subclasses(option) if not inspect.isabstract(rule)}
            if isinstance(value, tuple(rules.values())):
                return value
            if isinstance(value, str) and value in rules:
                return rules[value]()
            expected += [*rules, "a full class_path with its init_args"]
        elif option is not NoneType:
            with suppress(ArgumentError):
                parsed = _parser_of(option).parse_object({"value": value}).value
                # As suits a command line, the parser lets None pass, and takes the text "4" for a number.
                if parsed is not None and isinstance(parsed, str) == isinstance(value, str):
                    return parsed
            expected += map(str, get_args(option)) if get_origin(option) is Literal else [_type_name(option)]
    raise UserError(f"{name} must be {' or '.join(expected)}, not {value!r}.")


@cache
def _parser_of(hint: Any) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=hint)
    return parser


def _type_name(hint: Any) -> str:
    return str(hint) if get_args(hint) else hint.__name__


def _with_subclasses(cls: Any) -> list[Any]:
    return [cls, *(lower for subclass in cls.__subclasses__() for lower in _with_subclasses(subclass))]
