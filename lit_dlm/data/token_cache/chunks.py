"""A source's rows in chunks that depend on nothing but the rows, and the place from which to go on after each."""

import hashlib
import json
from collections.abc import Generator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lit_dlm.data.chat.schemas import is_failed_prediction, named_field
from lit_dlm.data.chat.values import preview
from lit_dlm.data.readers.sources import Source
from lit_dlm.data.rows import SourceRow, batched, checked_size, located, strictly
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


def read_chunks(source: Source, text_field: str | None, start: Position, cache: Path) -> Generator[Chunk, None, None]:
    parts = source.parts()
    rows = (
        (_only(text_field, row) if text_field is not None else row, part, number)
        for part in range(start.part, len(parts))
        for number, row in enumerate(strictly(parts[part]()), 1)
    )

    def after(row: SourceRow, part: int, number: int) -> Position:
        # Other objects, such as images, print with their address.
        text = json.dumps([len(parts), row.record], default=lambda value: type(value).__name__)
        return Position(part, number, hashlib.sha256(text.encode()).hexdigest()[:16])

    if start.rows:
        last_read = next(islice(rows, start.rows - 1, None), None)
        if last_read is None or after(*last_read) != start:
            raise UserError(f"{source.name} has changed since its first shards were written; delete {cache}")
    for batch in batched(rows, lambda placed: checked_size(placed[0].record), CHUNK_CHARACTERS):
        yield Chunk([row for row, _, _ in batch], after(*batch[-1]))


def _only(field: str, row: SourceRow) -> SourceRow:
    if is_failed_prediction(row.record):
        return row  # It has no such field, and is counted later.
    with located(row.where):
        value = named_field(row.record, field)
        if isinstance(value, list | dict | bool | bytes):
            raise UserError(f"`{field}` must be text, not {preview(value)}")
    return SourceRow({"text": "" if value is None else value}, row.where)
