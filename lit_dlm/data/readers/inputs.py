"""The forms in which a source is given: a name, rows in memory, or a mixture of those."""

import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lit_dlm.data.chat.schemas import KNOWN_FIELDS
from lit_dlm.data.chat.values import field_name, preview
from lit_dlm.data.readers.files import FORMATS, extension
from lit_dlm.data.readers.options import ReadOptions
from lit_dlm.errors import UserError, require


@dataclass(frozen=True, eq=False, repr=False)
class InMemory:
    """Rows that were given as a Python object."""

    name: str  # of the setting, for messages
    rows: Iterable[Any]
    is_table: bool = False

    def __repr__(self) -> str:
        return self.name


# The command line reads annotations at run time, and takes only names.
if TYPE_CHECKING:
    SourceLike = str | os.PathLike[str] | Iterable[Any] | InMemory
else:
    SourceLike = str


@dataclass(frozen=True)
class WeightedSource:
    """One source of a mixture.

    Args:
        source: A file, folder or pattern, `hub:repo[:config]:split`, or a built-in task.
        weight: Its share of the training tokens, relative to the sum of the weights.
        text_field: Read only this field of each row, as plain text.
        fields: In place of `data.fields`, for this source. {} for no mapping.
        encoding: In place of `data.encoding`, for this source.
    """

    source: SourceLike
    weight: float | None = None
    text_field: str | None = None
    fields: dict[str, str] | None = None
    encoding: str | None = None

    def options(self, default: ReadOptions = ReadOptions()) -> ReadOptions:
        own = self.fields is not None or self.text_field is not None
        return ReadOptions(self.fields if own else default.fields, self.encoding or default.encoding, self.text_field)


_ENTRY_KEYS = WeightedSource.__dataclass_fields__.keys()


def as_source(value: Any, name: str) -> str | InMemory:
    """One source, checked without reading it. `name` is that of its setting."""
    if isinstance(value, str | InMemory):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, Sequence):
        return InMemory(name, _table_rows(value, name), is_table=True)
    # Training on the names of files, in place of their content, would go unnoticed.
    if all(isinstance(item, str | os.PathLike) and (" " not in str(item) or _is_name(item)) for item in value):
        require(
            not any(map(_is_name, value)),
            f"{name} lists names of sources: give one name or a pattern, or for training a mixture, in which "
            'an entry has `source` and `weight`. If they are the texts themselves, write rows like {"text": ...}',
        )
    return InMemory(name, value)


def as_training_source(value: Any, fields: Collection[str] = ()) -> str | InMemory | list[WeightedSource]:
    """One source or a mixture, checked without reading it. `fields` are the user's names for a row's fields."""
    is_list = isinstance(value, list | tuple)
    require(not is_list or value, "data.train is an empty list; give it at least one source")
    if not is_list or not _is_entry(value[0], fields):
        return as_source(value, "data.train")
    entries = [_entry(item, f"data.train[{index}]") for index, item in enumerate(value)]
    for entry in entries:
        weight = 1 if entry.weight is None and len(entries) == 1 else entry.weight
        require(
            isinstance(weight, int | float) and 0 < weight < math.inf,
            f"data.train: the weight of {entry.source} must be a positive number, not {preview(entry.weight)}",
        )
        twins = [other for other in entries if (other.source, other.options()) == (entry.source, entry.options())]
        require(len(twins) == 1, f"data.train lists {entry.source} twice; list it once, with the sum of the weights")
    return entries


def weighted_sources(value: Any) -> list[WeightedSource]:
    """Any source as a mixture."""
    given = [] if value is None else as_training_source(value)
    return given if isinstance(given, list) else [WeightedSource(given)]


def _table_rows(value: Any, name: str) -> Iterable[Any]:
    import datasets
    import pandas

    if isinstance(value, datasets.Dataset):
        return value
    if isinstance(value, pandas.DataFrame):
        require(value.columns.is_unique, f"{name} has two columns of one name; rename one of them")
        return value.to_dict("records")
    if isinstance(value, datasets.DatasetDict | datasets.IterableDatasetDict):
        fix = f"give one of its splits, as in dataset[{next(iter(value), 'train')!r}]"
    elif isinstance(value, datasets.IterableDataset):
        fix = "write hub:repo[:config]:split to stream from the Hub, or give list(dataset.take(n))"
    else:  # A torch Dataset or DataLoader, for one.
        fix = "give a path, a datasets.Dataset or a list of rows of text, which the DataModule tokenises and batches"
    raise UserError(f"{name} cannot be of type {type(value).__name__}: {fix}.")


def _is_name(item: Any) -> bool:
    """Whether it looks like the name of a source."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    # Path.exists raises for a text that is too long for a name.
    is_there = bool(item.strip("./")) and os.path.exists(item)  # noqa: PTH110
    return is_there or (
        " " not in item and (item.startswith(("hub:", "builtin:", "calculations:")) or extension(Path(item)) in FORMATS)
    )


def _is_entry(item: Any, fields: Collection[str]) -> bool:
    """Whether it is meant for a mixture. A row may have a `source` too, but then has a field to read beside it."""
    if not isinstance(item, Mapping):
        return hasattr(item, "source")  # a WeightedSource, or a parser's namespace
    if "weight" in item and _is_name(item.get("source")):
        return True
    read = KNOWN_FIELDS | set(map(field_name, fields))
    is_row = not item.keys() <= _ENTRY_KEYS and any(field_name(key) in read for key in item)
    return not is_row and bool(item.keys() & {"source", "weight"})


def _entry(item: Any, name: str) -> WeightedSource:
    keys = item if isinstance(item, Mapping) else getattr(item, "__dict__", {})
    if keys.get("source") is None or not keys.keys() <= _ENTRY_KEYS:
        raise UserError(
            "data.train: an entry has `source`, `weight` and perhaps `text_field`, `fields` or `encoding`, "
            f"unlike {preview(item)}. If these are rows, give datasets.Dataset.from_list(rows)"
        )
    return WeightedSource(**{**keys, "source": as_source(keys["source"], name)})
