"""Rows from one local file. JSON is parsed as text, so that no value changes type on the way."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from lit_dlm.data.messages import preview
from lit_dlm.errors import UserError

FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".txt": "text", ".parquet": "parquet"}
TABLES = (".csv", ".tsv")

_CHUNK = 1 << 16
_NOT_SPACE = re.compile(r"\S")
_UNDECODED = re.compile("[\udc80-\udcff]")  # what errors="surrogateescape" makes of a bad byte


class Row(NamedTuple):
    record: dict[str, Any]
    where: str  # for messages: "train.jsonl, line 3"


class _WrittenFloat(float):
    """A number that remembers its spelling, so that an answer of 1.50 is not learnt as 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return str(self.text)


_DECODER = json.JSONDecoder(parse_float=_WrittenFloat)


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_format(path: Path) -> str:
    if extension(path) in TABLES:
        raise UserError(f"{path}: CSV and TSV files cannot be read yet; convert it to JSON Lines")
    if extension(path) not in FORMATS:
        raise UserError(f"{path}: unknown file type; the name must end in {', '.join(FORMATS)}, or that and .gz")
    return FORMATS[extension(path)]


def read_file(path: Path, *, as_prompts: bool) -> Iterator[Row]:
    """A text file is one document, or with `as_prompts` a prompt on each line."""
    kind = file_format(path)
    with reading(path), _open(path) as binary:
        if kind == "parquet":
            yield from _parquet_rows(binary, path)
            return
        with io.TextIOWrapper(binary, _encoding(binary), errors="surrogateescape") as text:
            if kind == "json":
                yield from _json_rows(text, path)
            elif as_prompts:
                yield from (Row({"prompt": line.strip()}, where) for line, where in _lines(text, path))
            elif (document := _decoded(text.read(), path, 1)).strip():
                yield Row({"text": document}, str(path))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the ways in which a file can be unreadable into one line."""
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise UserError(f"{path} cannot be read: {reason}") from error


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


def _encoding(binary: IO[bytes]) -> str:
    head = binary.read(4)
    binary.seek(0)
    if head in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    if b"\0" in head[:2]:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def _decoded(text: str, path: Path, first_line: int) -> str:
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        line = first_line + text.count("\n", 0, bad.start())
        raise UserError(f"{path}, line {line}: the text is neither UTF-8 nor UTF-16; save the file as UTF-8")
    return text


def _lines(text: IO[str], path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(text, 1):
        # Files that were joined end to end have a byte-order mark at each seam.
        if (line := line.removeprefix("\ufeff")).strip():
            yield _decoded(line, path, number), f"{path}, line {number}"


def _json_rows(text: IO[str], path: Path) -> Iterator[Row]:
    is_array = _JsonScanner(text, path).peek() == "["
    text.seek(0)
    for value, where in _JsonScanner(text, path).items() if is_array else _json_lines(text, path):
        if not isinstance(value, dict):
            raise UserError(f'{where}: a row must be an object, like {{"prompt": ...}}, not {preview(value)}')
        yield Row(value, where)


def _json_lines(text: IO[str], path: Path) -> Iterator[tuple[Any, str]]:
    for line, where in _lines(text, path):
        try:
            yield _DECODER.decode(line), where
        except (ValueError, RecursionError) as error:
            raise _bad_json(where, getattr(error, "msg", "too large or too deeply nested")) from None


def _bad_json(where: str, reason: str) -> UserError:
    return UserError(f"{where}: not valid JSON ({reason}); write one object on each line, or one array of them")


class _JsonScanner:
    """Walks a JSON array without holding all of it."""

    def __init__(self, text: IO[str], path: Path) -> None:
        self._text, self._path = text, path
        self._buffer, self._position, self._line = "", 0, 1

    def items(self) -> Iterator[tuple[Any, str]]:
        self._take("[")
        while self.peek() != "]":
            where = self._where()
            yield self._value(), where
            if self.peek() != "]":
                self._take(",")
        self._take("]")
        if self.peek():
            raise _bad_json(self._where(), "text follows the array")

    def peek(self) -> str:
        """The next character that is no white space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise _bad_json(self._where(), f"Expecting '{character}' or the end of the array")
        self._advance(self._position + 1)

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                if self._read_more():
                    continue
                self._advance(error.pos)
                raise _bad_json(self._where(), error.msg) from None
            except (ValueError, RecursionError):
                raise _bad_json(self._where(), "too large or too deeply nested") from None
            self._advance(end)
            return value

    def _read_more(self) -> bool:
        rest = self._buffer[self._position :]
        # Doubling keeps the time linear when one item spans many chunks.
        if more := self._text.read(max(_CHUNK, len(rest))):
            self._buffer, self._position = _decoded(rest + more, self._path, self._line), 0
        return bool(more)

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _where(self) -> str:
        return f"{self._path}, line {self._line}"


def _parquet_rows(binary: IO[bytes], path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(binary).iter_batches(batch_size=1024)
        records = (record for batch in batches for record in batch.to_pylist())
        yield from (Row(record, f"{path}, row {number}") for number, record in enumerate(records, 1))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a valid Parquet file: {' '.join(str(error).split())}") from error
