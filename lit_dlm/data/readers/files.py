"""Rows from one local file, by its format."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from lit_dlm.data import rows
from lit_dlm.data.readers.json_rows import json_rows
from lit_dlm.data.readers.options import ReadOptions
from lit_dlm.data.readers.tables import table_rows
from lit_dlm.data.readers.text import check_text, numbered_lines, open_text, undecoded
from lit_dlm.data.rows import BadRow, SourceRow, numbered
from lit_dlm.errors import UserError

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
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


def read_file(
    path: Path, kind: str, name: str, options: ReadOptions, *, as_prompts: bool
) -> Iterator[SourceRow | BadRow]:
    """A text file is one document, or with `as_prompts` a prompt on each line. `name` is for messages."""
    with reading(name), _open(path) as binary:
        if kind == "parquet":
            yield from _parquet_rows(binary, name)
            return
        with open_text(binary, options.encoding) as text:
            if kind == "json":
                yield from json_rows(text, name)
            elif kind == "text":
                yield from _prompt_lines(text, name) if as_prompts else _document(text, name)
            else:
                yield from table_rows(text, name, "," if kind == "csv" else "\t", options.header_names)


@contextmanager
def reading(name: Path | str) -> Iterator[None]:
    """Turn the ways in which a file can be unreadable into one line."""
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise UserError(f"{name} cannot be read: {reason}") from error


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


def _prompt_lines(text: IO[str], name: str) -> Iterator[SourceRow | BadRow]:
    for number, line in numbered_lines(text):
        if line.strip():
            where = f"{name}, line {number}"
            try:
                check_text(line)
            except UserError as error:
                yield BadRow.at(where, line, error)
            else:
                yield SourceRow({"prompt": line.strip()}, where)


def _document(text: IO[str], name: str) -> Iterator[SourceRow]:
    document = text.read(rows.MAX_CHARACTERS + 2)
    try:
        check_text(document)
    except UserError as error:
        bad = undecoded(document)
        where = f"{name}, line {bad[0] + 1}" if bad else f"{name}, which is one row"
        raise UserError(f"{where}: {error}") from None
    if document.strip():
        yield SourceRow({"text": document}, name)


def _parquet_rows(binary: IO[bytes], name: str) -> Iterator[SourceRow | BadRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        # By default every row group is read ahead, and kept.
        file = pyarrow.parquet.ParquetFile(binary, buffer_size=1 << 20, pre_buffer=False)
        yield from numbered((record for batch in file.iter_batches(1024) for record in batch.to_pylist()), name)
    except pyarrow.ArrowException as error:
        raise UserError(f"{name} is not a valid Parquet file: {' '.join(str(error).split())}") from error
