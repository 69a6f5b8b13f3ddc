"""The kinds of source: local files, standard input, a Hub data set, a task or rows in memory."""

import glob
import hashlib
import json
import logging
import os
import re
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

from lit_dlm.data import word_problems
from lit_dlm.data.chat.values import preview
from lit_dlm.data.readers import calculations
from lit_dlm.data.readers.files import FORMATS, extension, file_format, read_file, reading
from lit_dlm.data.readers.inputs import InMemory, SourceLike, as_source, weighted_sources
from lit_dlm.data.readers.options import ReadOptions
from lit_dlm.data.rows import MAX_DEPTH, TOO_DEEP, ArrowRecord, BadRow, Rows, SourceRow, numbered, strictly
from lit_dlm.errors import SharedError, UserError, require

log = logging.getLogger(__name__)

# A split may be sliced, as in train[:100], so it can hold a colon of its own.
_HUB_NAME = re.compile(r"hub:(?P<repo>[^:\[]+)(?::(?P<config>[^:\[]+))?:(?P<split>[^:\[]+(?:\[.*\])?)")
_STREAMED_SPLIT = re.compile(r"(?P<split>[\w.-]+)(?:\[(?P<start>\d*):(?P<stop>\d*)\])?")
_LOOKS_LIKE_HUB = re.compile(r"[\w-][\w.-]*/[\w.-]+(:.*)?")

# Every rank digests its sources, so larger ones are known by their files' names, sizes and times.
HASHED_UP_TO = 1 << 26

Part = Callable[[], Rows]


class Source(ABC):
    name: str

    @abstractmethod
    def read(self, *, as_prompts: bool) -> Rows: ...

    @abstractmethod
    def digest(self) -> str:
        """Names the content, without the network and without reading much."""

    def rows(self, *, as_prompts: bool) -> Iterator[SourceRow]:
        """Raises at the first that cannot be parsed."""
        return strictly(self.read(as_prompts=as_prompts))

    def parts(self) -> Sequence[Part]:
        """The rows for training, in stretches that can each be opened without reading those before."""
        return [partial(self.read, as_prompts=False)]


def is_on_hub(name: object) -> bool:
    """Whether reading it asks the Hub."""
    return isinstance(name, str) and bool(re.match(r"hub:|calculations:\w+($|:hub:)", name))


def open_source(given: SourceLike, options: ReadOptions = ReadOptions()) -> Source:
    if isinstance(name := as_source(given, "the data"), InMemory):
        return MemorySource(name)
    if name.startswith("hub:"):
        return HubSource(name)
    if name.startswith("builtin:"):
        return BuiltinSource(name)
    if name.startswith("calculations:"):
        return CalculationsSource(name, options)
    is_stdin = name in ("-", "/dev/stdin") or name.startswith("stdin:")
    return StdinSource(name, options) if is_stdin else LocalSource(name, options)


def check_names(value: Any, processes: int = 1) -> None:
    """Refuse a misspelt source, or one that so many ranks cannot read, without reading it or asking the Hub."""
    for entry in weighted_sources(value):
        if isinstance(open_source(entry.source), StdinSource):
            _require_one_process(processes)


class LocalSource(Source):
    """A file, or the data files that a folder holds or a pattern matches, in the order of their names."""

    def __init__(self, name: str, options: ReadOptions = ReadOptions()) -> None:
        require(name, "the name of a data source is empty; give a path, hub:... or builtin:...")
        self.name, self._options = name, options
        with reading(name):
            self._files = {path: file_format(path) for path in _find_files(name)}

    def read(self, *, as_prompts: bool) -> Rows:
        for path, kind in self._files.items():
            yield from read_file(path, kind, str(path), self._options, as_prompts=as_prompts)

    def parts(self) -> Sequence[Part]:
        return [partial(read_file, path, kind, str(path), self._options) for path, kind in self._files.items()]

    def digest(self) -> str:
        with reading(self.name):
            stats = {path: path.stat() for path in self._files}
        if sum(stat.st_size for stat in stats.values()) > HASHED_UP_TO:
            # An editor can put the modification time back, but not the time of the last change.
            listing = [(path.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()]
            return hashlib.sha256(json.dumps(listing).encode()).hexdigest()
        total = hashlib.sha256()
        for path, kind in self._files.items():
            with reading(path), path.open("rb") as file:
                total.update(kind.encode() + hashlib.file_digest(file, "sha256").digest())
        return total.hexdigest()


class StdinSource(Source):
    """Standard input can be read only once, so it is copied to a file when rows or the digest are first asked for."""

    name = "standard input"

    def __init__(self, name: str, options: ReadOptions) -> None:
        _require_one_process()
        suffix = "." + (name.partition(":")[2].lower() if ":" in name else "jsonl")
        known = ", ".join(known[1:] for known in FORMATS)
        require(suffix in FORMATS, f"{name}: write - for JSON, or stdin: and one of {known}")
        self._kind, self._options = FORMATS[suffix], options

    def read(self, *, as_prompts: bool) -> Rows:
        for row in read_file(_copy_of(sys.stdin)[0], self._kind, self.name, self._options, as_prompts=as_prompts):
            if isinstance(row, BadRow) and self._kind == "json" and not row.start.startswith("{"):
                row = row._replace(error=f"{row.error}. For another format, write stdin:txt, stdin:csv or the like")
            yield row

    def digest(self) -> str:
        # As for a file with the same bytes, whose cache it shares.
        return hashlib.sha256(self._kind.encode() + _copy_of(sys.stdin)[1]).hexdigest()


def _require_one_process(processes: int = 1) -> None:
    """The environment knows of the other ranks before they have met."""
    launched = (int(os.environ.get(name) or 1) for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
    if (count := max(processes, *launched)) > 1:
        fix = "save the data to a file, or use one device"
        raise SharedError(f"standard input reaches only one of the {count} ranks; {fix}")


@cache
def _copy_of(stdin: TextIO) -> tuple[Path, bytes, TemporaryDirectory[str]]:
    """A file, its SHA-256, and its folder, which the cache keeps for as long as this process lasts."""
    require(stdin and not stdin.isatty(), "nothing is piped into standard input; pipe the data in, or name a file")
    with reading(StdinSource.name):
        folder = TemporaryDirectory(prefix="lit_dlm-stdin-")
        with (path := Path(folder.name, "data")).open("w+b") as file:
            shutil.copyfileobj(stdin.buffer, file)
            file.seek(0)
            return path, hashlib.file_digest(file, "sha256").digest(), folder


class HubSource(Source):
    """Nothing is asked of the Hub until rows are."""

    def __init__(self, name: str) -> None:
        parts = _HUB_NAME.fullmatch(name)
        if parts is None:
            raise UserError(f"{name}: write hub:repo[:config]:split, such as hub:openai/gsm8k:main:train")
        self.name = name
        self._repo, self._config, self._split = parts.groups()

    def read(self, *, as_prompts: bool) -> Rows:
        # Downloaded, so that `datasets` has the prompts next time.
        return self._rows_of(self._load(self._split), self.name)

    def parts(self) -> Sequence[Part]:
        streamed = _STREAMED_SPLIT.fullmatch(self._split)
        if streamed is None:  # A percentage, for one, needs the number of rows.
            return super().parts()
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

    def _part(self, stream: Any, index: int) -> Rows:
        count = stream.num_shards
        name = f"{self.name}, file {index + 1}" if count > 1 else self.name
        return self._rows_of(stream.shard(count, index), name)

    def _rows_of(self, records: Iterable[dict[str, Any]], name: str) -> Rows:
        with self._explained():
            yield from numbered(records, name, ArrowRecord)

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


class BuiltinSource(Source):
    def __init__(self, name: str) -> None:
        splits = {
            f"builtin:{task}:{split}": (split, difficulty)
            for task, difficulty in word_problems.TASKS.items()
            for split in word_problems.SPLIT_SIZES
        }
        require(name in splits, f"{name} is not built in; use one of {', '.join(splits)}")
        self.name = name
        self._split = splits[name]

    def read(self, *, as_prompts: bool) -> Rows:
        records = enumerate(_generated(*self._split), 1)
        return (SourceRow(dict(record), f"{self.name}, row {number}") for number, record in records)

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(_generated(*self._split)).encode()).hexdigest()


_generated = cache(word_problems.generate)  # A run and each run that it starts from ask for the same rows.


class CalculationsSource(Source):
    """`calculations:split[:source]`, where the source has GSM8K's rows."""

    def __init__(self, name: str, options: ReadOptions) -> None:
        self.name, (_, self._split, *origin) = name, name.split(":", 2)
        require(
            self._split in calculations.SPLITS,
            f"{name}: write calculations:train, :val or :test, and for a local copy calculations:train:FILE",
        )
        self._origin = open_source(origin[0] if origin else calculations.GSM8K, options)

    def read(self, *, as_prompts: bool) -> Rows:
        rows = calculations.make(self._origin.rows(as_prompts=False), self._split)
        require(rows, f"{self.name} has no rows; it needs more short solutions with two to four <<…>> annotations")
        return iter(rows)

    def digest(self) -> str:
        return f"calculations {calculations.VERSION}:{self._split}:{self._origin.digest()}"


class MemorySource(Source):
    """An item is a row, a list of messages, or a string: a text for training, and otherwise a prompt."""

    def __init__(self, given: InMemory) -> None:
        self.name, self._items, self._is_table = given.name, given.rows, given.is_table

    def read(self, *, as_prompts: bool) -> Rows:
        kind = ArrowRecord if self._is_table else dict
        return numbered(self._items, self.name, lambda item: kind(_as_record(item, as_prompts)))

    def digest(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        total = hashlib.sha256()
        for row in self.rows(as_prompts=False):
            total.update(ascii(row.record).encode())
        return total.hexdigest()


def _as_record(item: Any, as_prompts: bool) -> dict[str, Any]:
    match _plain(item):
        case dict(record):
            return record
        case str(text):
            return {"prompt": text.strip()} if as_prompts else {"text": text}
        case [dict(), *_] as messages:
            return {"messages": messages}
        case other:
            raise UserError(f"a row must be a dict, a string or a list of messages, not {preview(other)}")


def _plain(value: Any, depth: int = 0) -> Any:
    """A copy with JSON's containers in place of other mappings, tuples, arrays and tensors."""
    require(depth <= MAX_DEPTH, TOO_DEEP)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    return [_plain(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def _find_files(name: str) -> list[Path]:
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return _data_files(name, _visible_files(path))
    require(not path.exists(), f"{name} is not a regular file; save the data to one, or pipe it in and write -")
    if glob.escape(name) != name:
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207, it may be absolute
        require(matches, f"{name}: no such file or folder, and no match for it as a pattern")
        found = {file for match in matches for file in (_visible_files(match) if match.is_dir() else [match])}
        return _data_files(name, sorted(found))
    hub = _LOOKS_LIKE_HUB.fullmatch(name) and extension(path) not in FORMATS
    hint = f"; for a Hub data set, write hub:{name.partition(':')[0]}[:config]:split" if hub else ""
    raise UserError(f"{name}: no such file or folder{hint}")


def _visible_files(folder: Path) -> list[Path]:
    """With the links to folders, which could lead in a circle. They are reported, and not followed."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    return [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


def _data_files(name: str, paths: list[Path]) -> list[Path]:
    files = [path for path in paths if extension(path) in FORMATS and not path.is_dir()]
    require(files, f"{name} holds no data files; their names must end in {', '.join(FORMATS)}")
    if others := sorted(set(paths) - set(files)):
        what = "file(s) of other types or link(s) to folders"
        log.warning(f"{name}: passing over {len(others)} {what}, such as {others[0].name}.")
    return files
