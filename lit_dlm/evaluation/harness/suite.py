"""What to evaluate: tasks with their shots, lengths and data, as a suite's file gives them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar, get_args

from lit_dlm.errors import UserError, require
from lit_dlm.evaluation.harness.model import Overlong

Settings = TypeVar("Settings", "Entry", "Suite")


@dataclass(frozen=True)
class Entry:
    """One task, group or tag of the harness, or a set of prompts. What is None stays as the task has it.

    Args:
        metric: The one to show and to average, as `metric,filter`.
        chat: Put the prompt through the chat template, with shots as earlier turns.
        graded: If false, only speed is measured, and no code runs.
        limit: Take only so many examples, of each task in a group.
        source: Where the rows are, in place of the task's data set on the Hub.
        fewshot_source: Where its shots are then.
        encoding: Of those files, if it is not UTF-8, -16 or -32.
        prompt: A Jinja template over the source's rows. It makes an ungraded task that the harness need not know.
        config: Changes to the task's config in the harness, such as `doc_to_text`.
    """

    shots: int | None = None
    max_new_tokens: int | None = None
    temperature: float | int | None = None
    top_k: int | None = None
    top_p: float | int | None = None
    metric: str | None = None
    chat: bool = False
    graded: bool = True
    overlong: str = "refuse"
    limit: int | None = None
    source: str | None = None
    fewshot_source: str | None = None
    encoding: str | None = None
    prompt: str | None = None
    config: dict | None = None

    def __post_init__(self) -> None:
        for name, least in (("shots", 0), ("max_new_tokens", 1), ("limit", 1)):
            value = getattr(self, name)
            require(value is None or value >= least, f"{name} must be at least {least}, not {value}.")
        require(self.overlong in get_args(Overlong), f"overlong must be one of {', '.join(get_args(Overlong))}.")
        require(self.source or not (self.prompt or self.fewshot_source), "prompt and fewshot_source need a source.")

    @property
    def is_graded(self) -> bool:
        return self.graded and self.prompt is None


@dataclass(frozen=True)
class Suite:
    """
    Args:
        tasks: An `Entry` for each name.
        batch_size: How many rows are decoded at once.
        lacks: What its paper has and it does not.
    """

    tasks: dict
    batch_size: int = 16
    lacks: str | None = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any], where: str) -> "Suite":
        """`defaults` holds settings for every task."""
        rest = dict(config)
        tasks, defaults = rest.pop("tasks", None), rest.pop("defaults", {})
        require(tasks and isinstance(tasks, dict), f"{where} is no suite: it needs `tasks`, with settings by name.")
        entries = {}
        for name, own in tasks.items():
            require(isinstance(defaults, dict), f"{where}: `defaults` must hold `key: value` lines.")
            require(isinstance(own, dict | None), f"{where}: {name} must hold `key: value` lines.")
            entries[str(name)] = _build(Entry, {**defaults, **(own or {})}, f"{where}, {name}")
        return _build(cls, {**rest, "tasks": entries}, where)


def _build(kind: type[Settings], values: Mapping[str, Any], where: str) -> Settings:
    types: dict[str, Any] = {field.name: field.type for field in fields(kind)}
    for key, value in values.items():
        require(key in types, f"{where}: there is no setting {key!r}. There are: {', '.join(types)}.")
        fits = isinstance(value, types[key]) and isinstance(value, bool) == (types[key] is bool)
        require(fits, f"{where}: {key} must be {getattr(types[key], '__name__', types[key])}, not {value!r}.")
    try:
        return kind(**values)
    except UserError as error:
        raise UserError(f"{where}: {error}") from error
