"""What ablations and diagnostics have in common: they are checked together, and measure at validation."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations
from typing import Any, Self

from lightning import Callback, Trainer

from lit_dlm.data.module import DataModule
from lit_dlm.errors import UserError, require
from lit_dlm.methods.base import Method


class Study(Callback):
    """It has no state to resume. Unless it has `turning_points`, it leaves training as it is."""

    #: The arguments that leave training as it is, so that a run may resume with others.
    free_settings: tuple[str, ...] = ("decode", "problems", "batch_size")
    _call: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        study = super().__new__(cls)
        study._call = args, kwargs  # a subclass need not keep them itself
        return study

    def __init__(self) -> None:
        super().__init__()

    @property
    def turning_points(self) -> Sequence[int]:
        """The steps that stand for all the settings that `apply` gives."""
        return ()

    def claims(self) -> list[str]:
        """The settings that it changes and the tags that it writes, none of which another may."""
        return []

    def prepare(self, module: Method, data: DataModule) -> None:
        """Read and check what does not depend on the step. It may be called more than once."""

    def apply(self, module: Method, step: int) -> None:
        """Give the module its settings for the step that follows this many."""

    def check(self, module: Method) -> None:
        """Refuse the module, with the settings that it has now. Its weights may not be ready to run."""

    def measure(self, trainer: Trainer, module: Method) -> None:
        """All ranks call this together."""

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        if stage in ("fit", "validate") and self is studies(trainer)[0]:
            check_studies(trainer, module, module.data, training=stage == "fit")

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            self.measure(trainer, module)


def given_arguments(study: Study) -> dict[str, Any]:
    """What it was made with, and the defaults of its class's own arguments."""
    args, kwargs = study._call
    positional = zip(inspect.signature(study.__init__).parameters, args, strict=False)  # type: ignore[misc]
    defaults = {name: one.default for name, one in _own_parameters(study).items() if one.default is not one.empty}
    return {**defaults, **dict(positional), **kwargs}


def deciding_arguments(study: Study) -> set[str] | None:
    """Of a class from outside the package that changes training: the arguments that are part of the experiment."""
    if _is_ours(type(study)) or type(study).apply is Study.apply:
        return None
    return _own_parameters(study).keys() - set(study.free_settings)


def _own_parameters(study: Study) -> dict[str, inspect.Parameter]:
    """Those of its outside classes. A subclass's hide those of its bases."""
    outside = [cls for cls in type(study).__mro__ if issubclass(cls, Study) and not _is_ours(cls)]
    found: dict[str, inspect.Parameter] = {}
    for init in (vars(cls)["__init__"] for cls in outside if "__init__" in vars(cls)):
        _, *parameters = inspect.signature(init).parameters.values()
        found = {one.name: one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)} | found
        if not any(one.kind is one.VAR_KEYWORD for one in parameters):
            break
    return found


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("lit_dlm.")


def studies(trainer: Trainer) -> list[Study]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Study)]  # type: ignore[attr-defined]


def check_studies(trainer: Trainer, module: Method, data: DataModule, *, training: bool = True) -> None:
    """Go through all the settings that the run will have, and come back to the module's own."""
    found = studies(trainer)
    for study in found:
        with _naming(study):
            study.prepare(module, data)
    claims = [(type(study).__name__, claim) for study in found for claim in study.claims()]
    for (first, one), (second, other) in combinations(claims, 2):
        shorter, longer = sorted((one, other), key=len)
        require(not f"{longer}.".startswith(f"{shorter}."), f"{first} and {second} both set {longer}: keep one.")

    own = {name: getattr(module, name) for name in module.setting_names()}
    steps = sorted({0, *(step for study in found for step in study.turning_points)})

    def move_to(step: int) -> None:
        for study in found if training else ():
            with _naming(study):
                study.apply(module, step)

    # A late value may bring weights with it, which the early steps then have too.
    for step in steps:
        move_to(step)
    for step in steps:
        move_to(step)
        for study in found:
            with _naming(study):
                study.check(module)
    for name, value in own.items():
        if getattr(module, name) is not value:
            module.change(name, value)


@contextmanager
def _naming(study: Study) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{type(study).__name__}: {error}") from error
