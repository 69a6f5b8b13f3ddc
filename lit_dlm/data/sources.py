"""What a source string names: local files, a Hub data set or the built-in task."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from lit_dlm.data import word_problems
from lit_dlm.data.files import FORMATS, TABLES, Row, extension, file_format, read_file, reading
from lit_dlm.data.mixture import weighted_sources
from lit_dlm.errors import UserError, require

log = logging.getLogger(__name__)

# A split may be sliced, as in train[:100], so it can hold a colon of its own.
_HUB_NAME = re.compile(r"hub:(?P<repo>[^:\[]+)(?::(?P<config>[^:\[]+))?:(?P<split>[^:\[]+(?:\[.*\])?)")
_STREAMED_SPLIT = re.compile(r"(?P<split>[\w.-]+)(?:\[(?P<start>\d*):(?P<stop>\d*)\])?")
_LOOKS_LIKE_HUB = re.compile(r"[\w-][\w.-]*/[\w.-]+(:.*)?")

# Every rank digests its sources, so larger ones are known by their files' names, sizes and times.
HASHED_UP_TO = 1 << 26

Part = Callable[[], Iterator[Row]]


class Source(Protocol):
    name: str

    def rows(self, *, as_prompts: bool) -> Iterator[Row]: ...

    def parts(self) -> Sequence[Part]:
        """The rows for training, in stretches that can each be opened without reading those before."""

    def digest(self) -> str:
        """Names the content, without the network and without reading much."""


def open_source(name: str) -> Source:
    if name.startswith("hub:"):
        return HubSource(name)
    if name.startswith("builtin:"):
        return BuiltinSource(name)
    return LocalSource(name)


def check_names(value: Any) -> None:
    """Refuse a misspelt source, or one in a mixture, without reading it or asking the Hub."""
    for entry in weighted_sources(value):
        open_source(entry.source)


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
        self._root = path

    def rows(self, *, as_prompts: bool) -> Iterator[Row]:
        for path in self._files:
            yield from read_file(path, as_prompts=as_prompts)

    def parts(self) -> Sequence[Part]:
        return [partial(read_file, path, as_prompts=False) for path in self._files]

    def digest(self) -> str:
        with reading(self._root):
            stats = {str(path.relative_to(self._root.parent)): path.stat() for path in self._files}
        if sum(stat.st_size for stat in stats.values()) > HASHED_UP_TO:
            listing = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
            return hashlib.sha256(json.dumps(listing).encode()).hexdigest()
        total = hashlib.sha256()
        for path in self._files:
            with reading(path), path.open("rb") as file:
                total.update(file_format(path).encode() + hashlib.file_digest(file, "sha256").digest())
        return total.hexdigest()


class HubSource:
    """Nothing is asked of the Hub until rows are."""

    def __init__(self, name: str) -> None:
        parts = _HUB_NAME.fullmatch(name)
        if parts is None:
            raise UserError(f"{name}: write hub:repo[:config]:split, such as hub:openai/gsm8k:main:train")
        self.name = name
        self._repo, self._config, self._split = parts.groups()

    def rows(self, *, as_prompts: bool) -> Iterator[Row]:
        # Downloaded, so that `datasets` has the prompts next time.
        return self._rows_of(self._load(self._split), self.name)

    def parts(self) -> Sequence[Part]:
        streamed = _STREAMED_SPLIT.fullmatch(self._split)
        if streamed is None:  # A percentage, for one, needs the number of rows.
            return [partial(self.rows, as_prompts=False)]
        stream = self._load(streamed["split"], streaming=True)
        if streamed["start"] or streamed["stop"]:
            start, stop = (int(edge) if edge else None for edge in (streamed["start"], streamed["stop"]))
            return [lambda: islice(self._rows_of(stream, self.name), start, stop)]
        return [partial(self._part, stream, index) for index in range(stream.num_shards)]

    def digest(self) -> str:
        return self.name

    def _load(self, split: str, **options: bool) -> Any:
        import datasets

        with self._explained():
            return datasets.load_dataset(self._repo, self._config, split=split, **options)

    def _part(self, stream: Any, index: int) -> Iterator[Row]:
        count = stream.num_shards
        return self._rows_of(stream.shard(count, index), f"{self.name}, file {index + 1}" if count > 1 else self.name)

    def _rows_of(self, records: Iterable[dict[str, Any]], name: str) -> Iterator[Row]:
        with self._explained():
            yield from _numbered(records, name)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # From the network, the Hub, the loader or the files: no common base.
            reason = " ".join(str(error).split())[:300] or type(error).__name__
            raise UserError(
                f"{self.name} cannot be loaded ({reason}); check the name and the network, or give a local file. "
                "To train offline, run `prepare` with the same settings first"
            ) from error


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

    def parts(self) -> Sequence[Part]:
        return [partial(self.rows, as_prompts=False)]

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
