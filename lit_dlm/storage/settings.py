"""Settings as JSON, in the `class_path` and `init_args` form of the config files."""

import importlib
import inspect
import sys
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import PurePath
from typing import Any, get_args

from lightning import Callback, LightningModule
from lightning.pytorch.strategies import Strategy

from lit_dlm.errors import UserError, first_line, require

#: The `metadata` of a dataclass's field that is newer than stored runs. At its default it is left out, as they have it.
SAVED_IF_CHANGED = {"saved_if_changed": True}


def class_path(cls: type) -> str:
    """The name under the outermost package that exports the class, so that files may move below it."""
    parts = cls.__module__.split(".")
    for depth in range(1, len(parts)):
        package = ".".join(parts[:depth])
        if getattr(sys.modules[package], cls.__name__, None) is cls:
            return f"{package}.{cls.__name__}"
    return f"{cls.__module__}.{cls.__name__}"


def to_json(value: Any) -> Any:
    if is_dataclass(value):
        init_args = {
            field.name: to_json(getattr(value, field.name))
            for field in fields(value)
            if field.init and not (field.metadata == SAVED_IF_CHANGED and getattr(value, field.name) == field.default)
        }
        return {"class_path": class_path(type(value)), "init_args": init_args}
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    require(
        value is None or isinstance(value, str | int | float),
        f"A {type(value).__name__} cannot be saved as a setting: make it a dataclass.",
    )
    return value


def from_json(value: Any, *, trust_classes: bool) -> Any:
    if isinstance(value, list):
        return [from_json(item, trust_classes=trust_classes) for item in value]
    if not isinstance(value, dict):
        return value
    if "class_path" not in value:
        return {key: from_json(item, trust_classes=trust_classes) for key, item in value.items()}
    cls = import_class(value["class_path"], trust_classes=trust_classes)
    return cls(**from_json(value.get("init_args", {}), trust_classes=trust_classes))


def check_classes(value: Any, *, trust_classes: bool) -> None:
    """Refuse stored settings that name a class which may not be imported, before a parser imports it."""
    if isinstance(value, dict) and "class_path" in value:
        cls = import_class(value["class_path"], trust_classes=trust_classes)
        for name, item in {} if trust_classes else value.get("init_args", {}).items():
            # The parser would take a string here for an import path, or for a file that names one.
            require(
                not (isinstance(item, str) and classes_in(arguments_of(cls).get(name))),
                f"The model's {name} names {item}, which may run code: if you trust it, pass --trust_classes true.",
            )
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        check_classes(item, trust_classes=trust_classes)


def arguments_of(cls: type) -> dict[str, Any]:
    """Each argument's annotation. A module passes those that it does not name on to its bases."""
    bases = [base for base in cls.__mro__ if issubclass(base, LightningModule)] or [cls]
    return {
        name: parameter.annotation
        for base in reversed(bases)
        for name, parameter in inspect.signature(base).parameters.items()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def classes_in(annotation: Any) -> list[type]:
    """The classes of settings that an argument may be."""
    return [part for part in get_args(annotation) or [annotation] if isinstance(part, type) and is_dataclass(part)]


def import_class(path: str, *, trust_classes: bool) -> type:
    """A class that a stored model names. Unless trusted, it must be one of our own methods, settings or
    public callbacks."""
    refusal = (
        f"The model names the class {path}, which is not a method or setting of lit_dlm. Importing it runs its "
        "code: if you trust it, pass trust_classes=True, or --trust_classes true."
    )
    require(trust_classes or path.startswith("lit_dlm."), refusal)
    module, _, name = path.rpartition(".")
    try:
        cls = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise UserError(f"The model needs the class {path}, which was not found: {first_line(error)}") from error
    ours = isinstance(cls, type) and cls.__module__.startswith("lit_dlm.")
    require(trust_classes or (ours and _may_be_stored(cls)), refusal)
    return cls


def _may_be_stored(cls: type) -> bool:
    if issubclass(cls, Callback):
        # The private ones write wherever their arguments say.
        return class_path(cls) == f"lit_dlm.callbacks.{cls.__name__}"
    return is_dataclass(cls) or issubclass(cls, LightningModule | Strategy)
