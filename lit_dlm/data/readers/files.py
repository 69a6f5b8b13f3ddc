"""Rows from one local file, by its format."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from lit_dlm.data import rows
from lit_dlm.data.readers.json_rows import json_rows
from lit_dlm.data.readers.options import ReadOptions
from lit_dlm.data.readers.tables import table_rows
from lit_dlm.data.readers.text import check_text, line_rows, open_text, undecoded
from lit_dlm.data.rows import ArrowRecord, Rows, SourceRow, located, numbered
from lit_dlm.errors import UserError

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".traj": "json",  # SWE-agent's
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".parquet": "parquet",
}


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_format(path: Path) -> str:
    if extension(path) not in FORMATS:
        raise UserError(f"{path}: unknown file type; the name must end in {', '.join(FORMATS)}, or that and .gz")
    return FORMATS[extension(path)]


def read_file(path: Path, kind: str, name: str, options: ReadOptions, *, as_prompts: bool = False) -> Rows:
    """A text file is one document, or with `as_prompts` a prompt on each line. `name` is for messages."""
    with reading(name), path.open("rb") as file:
        binary: Any = gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file  # noqa: SIM115
        if kind == "parquet":
            yield from _parquet_rows(binary, name)
            return
        with open_text(binary, options.encoding) as text:
            if kind == "json":
                yield from json_rows(text, name)
            elif kind != "text":
                yield from table_rows(text, name, "," if kind == "csv" else "\t", options.header_names)
            elif as_prompts:
                yield from line_rows(text, name, lambda line: {"prompt": line.strip()})
            else:
                yield from _document(text, name)


@contextmanager
def reading(name: Path | str) -> Iterator[None]:
    """Turn the ways in which a file can be unreadable into one line."""
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise UserError(f"{name} cannot be read: {reason}") from error


def _document(text: IO[str], name: str) -> Rows:
    document = text.read(rows.MAX_CHARACTERS + 2)
    bad = undecoded(document)
    with located(f"{name}, line {bad[0] + 1}" if bad else f"{name}, which is one row"):
        if check_text(document).strip():
            yield SourceRow({"text": document}, name)


def _parquet_rows(binary: IO[bytes], name: str) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        # By default every row group is read ahead, and kept.
        file = pyarrow.parquet.ParquetFile(binary, buffer_size=1 << 20, pre_buffer=False)
        batches = (batch.to_pylist(maps_as_pydicts="lossy") for batch in file.iter_batches(1024))
        yield from numbered(chain.from_iterable(batches), name, ArrowRecord)
    except pyarrow.ArrowException as error:
        raise UserError(f"{name} is not a valid Parquet file: {' '.join(str(error).split())}") from error
