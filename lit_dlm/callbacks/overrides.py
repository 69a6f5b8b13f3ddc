"""Replacing a setting by its dotted name, with a value as it comes from YAML."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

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
    expected: list[str] = []
    for option in options:
        kind = get_origin(option) or option
        if kind is Literal:
            if value in get_args(option):
                return value
            expected += map(str, get_args(option))
            continue
        if type(value) is kind or (is_dataclass(kind) and isinstance(value, option)):
            return value
        if (kind, type(value)) in ((float, int), (tuple, list)):
            return kind(value)
        if not is_dataclass(kind):
            expected += [] if kind is type(None) else [kind.__name__]
            continue
        rules = {rule.__name__: rule for rule in _with_subclasses(option) if not inspect.isabstract(rule)}
        if isinstance(value, str) and value in rules:
            return rules[value]()
        # The parser has built the rules whose class_path is in full. A stored config could not name any other.
        expected += [*rules, "a full class_path with its init_args"]
    raise UserError(f"{name} must be {' or '.join(expected)}, not {value!r}.")


def _with_subclasses(cls: Any) -> list[Any]:
    return [cls, *(lower for subclass in cls.__subclasses__() for lower in _with_subclasses(subclass))]
