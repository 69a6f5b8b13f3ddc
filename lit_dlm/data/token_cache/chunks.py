"""A source's rows in chunks that depend on nothing but the rows, and the place from which to go on after each."""

import hashlib
import json
from collections.abc import Generator
from typing import NamedTuple

from lit_dlm.data.chat.messages import preview
from lit_dlm.data.chat.schemas import is_failed_prediction, named_field
from lit_dlm.data.readers.sources import Source
from lit_dlm.data.rows import SourceRow, located, size_of
from lit_dlm.errors import UserError

# Enough for the tokenizer's threads to share, and little enough to keep memory flat.
CHUNK_CHARACTERS = 1 << 18


class Position(NamedTuple):
    part: int = 0
    rows: int = 0  # of that part, that have been read
    landmark: str = ""  # of the last of them. The Hub's sources are known by name, and could change unnoticed.


class Chunk(NamedTuple):
    rows: list[SourceRow]
    end: Position


class SourceChangedError(Exception):
    """The rows are not those that were there when the position was taken."""


def read_chunks(source: Source, text_field: str | None, start: Position) -> Generator[Chunk, None, None]:
    parts = source.parts()
    rows: list[SourceRow] = []
    size, found = 0, not start.rows
    for part in range(start.part, len(parts)):
        for number, whole_row in enumerate(parts[part](), 1):
            row = whole_row if text_field is None else _only(text_field, whole_row)
            if not found:
                found = number == start.rows
                if found and _landmark(row, len(parts)) != start.landmark:
                    raise SourceChangedError
                continue
            rows.append(row)
            size += size_of(row.record)
            last = part, number
            if size >= CHUNK_CHARACTERS:
                yield Chunk(rows, Position(*last, _landmark(row, len(parts))))
                rows, size = [], 0
        if not found:
            break
    if not found:
        raise SourceChangedError
    if rows:
        yield Chunk(rows, Position(*last, _landmark(rows[-1], len(parts))))


def _only(field: str, row: SourceRow) -> SourceRow:
    if is_failed_prediction(row.record):
        return row  # It has no such field, and is counted later.
    with located(row):
        value = named_field(row.record, field)
        if isinstance(value, list | dict | bool | bytes):
            raise UserError(f"`{field}` must be text, not {preview(value)}")
    return SourceRow({"text": "" if value is None else value}, row.where)


def _landmark(row: SourceRow, parts: int) -> str:
    # Other objects, such as images, print with their address.
    text = json.dumps([parts, row.record], default=lambda value: type(value).__name__)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
