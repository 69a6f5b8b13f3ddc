"""What a source string names: local files, a Hub data set or the built-in task."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from lit_dlm.data import word_problems
from lit_dlm.data.files import FORMATS, TABLES, Row, extension, file_format, read_file, reading
from lit_dlm.errors import UserError, require

log = logging.getLogger(__name__)

# A split may be sliced, as in train[:100], so it can hold a colon of its own.
_HUB_NAME = re.compile(r"hub:(?P<repo>[^:\[]+)(?::(?P<config>[^:\[]+))?:(?P<split>[^:\[]+(?:\[.*\])?)")
_LOOKS_LIKE_HUB = re.compile(r"[\w-][\w.-]*/[\w.-]+(:.*)?")


class Source(Protocol):
    name: str

    def rows(self, *, as_prompts: bool) -> Iterator[Row]: ...

    def digest(self) -> str:
        """Of the content, wherever it lies."""


def open_source(name: str) -> Source:
    if name.startswith("hub:"):
        return HubSource(name)
    if name.startswith("builtin:"):
        return BuiltinSource(name)
    return LocalSource(name)


class LocalSource:
    """A file, or the data files under a folder in the order of their names."""

    def __init__(self, name: str) -> None:
        require(name, "the name of a data source is empty; give a path, hub:... or builtin:...")
        self.name = name
        path = Path(name).expanduser()
        with reading(path):
            if not path.exists():
                hub = _LOOKS_LIKE_HUB.fullmatch(name) and extension(path) not in (*FORMATS, *TABLES)
                hint = f"; for a Hub data set, write hub:{name.partition(':')[0]}[:config]:split" if hub else ""
                raise UserError(f"{name}: no such file or folder{hint}")
            require(path.is_dir() or path.is_file(), f"{name} is not a regular file; save the data to one")
            self._files = _data_files(path) if path.is_dir() else [path]

    def rows(self, *, as_prompts: bool) -> Iterator[Row]:
        for path in self._files:
            yield from read_file(path, as_prompts=as_prompts)

    def digest(self) -> str:
        total = hashlib.sha256()
        for path in self._files:
            with reading(path), path.open("rb") as file:
                total.update(file_format(path).encode() + hashlib.file_digest(file, "sha256").digest())
        return total.hexdigest()


class HubSource:
    def __init__(self, name: str) -> None:
        parts = _HUB_NAME.fullmatch(name)
        if parts is None:
            raise UserError(f"{name}: write hub:repo[:config]:split, such as hub:openai/gsm8k:main:train")
        import datasets

        self.name = name
        try:
            self._dataset = datasets.load_dataset(parts["repo"], parts["config"], split=parts["split"])
        except Exception as error:  # From the network, the Hub, the loader or the files: no common base.
            reason = " ".join(str(error).split())[:300] or type(error).__name__
            raise UserError(
                f"{name} cannot be loaded ({reason}); check the name and the network, or give a local file"
            ) from error

    def rows(self, *, as_prompts: bool) -> Iterator[Row]:
        return _numbered(self._dataset, self.name)

    def digest(self) -> str:
        total = hashlib.sha256(str(self._dataset.data.schema).encode())
        for table in self._dataset.with_format("arrow").iter(batch_size=1024):
            for batch in table.to_batches():
                total.update(batch.serialize())
        return total.hexdigest()


class BuiltinSource:
    def __init__(self, name: str) -> None:
        splits = {
            f"builtin:{task}:{split}": (split, difficulty)
            for task, difficulty in word_problems.TASKS.items()
            for split in word_problems.SPLIT_SIZES
        }
        require(name in splits, f"{name} is not built in; use one of {', '.join(splits)}")
        self.name = name
        self._split = splits[name]

    @cached_property
    def _records(self) -> list[dict[str, str]]:
        return word_problems.generate(*self._split)

    def rows(self, *, as_prompts: bool) -> Iterator[Row]:
        return _numbered(self._records, self.name)

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self._records).encode()).hexdigest()


def _numbered(records: Iterable[dict[str, Any]], name: str) -> Iterator[Row]:
    return (Row(record, f"{name}, row {number}") for number, record in enumerate(records, 1))


def _data_files(folder: Path) -> list[Path]:
    visible = [
        path
        for path in sorted(folder.rglob("*"))
        if not path.is_dir() and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    # Tables are kept so that they are refused by name, rather than passed over.
    files = [path for path in visible if extension(path) in (*FORMATS, *TABLES)]
    require(files, f"{folder} holds no data files; their names must end in {', '.join(FORMATS)}")
    if others := sorted(set(visible) - set(files)):
        log.warning(f"{folder}: passing over {len(others)} file(s) of other types, such as {others[0].name}.")
    return files
