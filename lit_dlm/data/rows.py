"""What a reader yields, and the limits on one row."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from lit_dlm.errors import UserError, require

T = TypeVar("T")

MAX_CHARACTERS = 100_000_000
# Text has about 4. Far above that a row cannot fit a context, and is refused without the wait for its tokens.
MAX_CHARACTERS_PER_TOKEN = 64
MAX_DEPTH = 100  # well below where `json`, `pickle` and templates run out of stack
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep; flatten it"


class SourceRow(NamedTuple):
    record: dict[str, Any]
    where: str  # for messages: "train.jsonl, line 3"


class ArrowRecord(dict[str, Any]):
    """A row from Parquet or `datasets`, in which a null may stand for a key that only other rows have."""


class BadRow(NamedTuple):
    """A row that cannot be parsed, after which reading can go on."""

    start: str  # of its text
    error: str  # with the file and line

    @classmethod
    def at(cls, where: str, text: str, reason: object) -> "BadRow":
        return cls(text[:200].strip(), f"{where}: {reason}")


Rows = Iterator[SourceRow | BadRow]


def parse_row(where: str, item: T, parse: Callable[[T], dict[str, Any]]) -> SourceRow | BadRow:
    try:
        return SourceRow(parse(item), where)
    except UserError as error:
        return BadRow.at(where, item if isinstance(item, str) else "", error)


def strictly(rows: Rows) -> Iterator[SourceRow]:
    for row in rows:
        if isinstance(row, BadRow):
            raise UserError(row.error)
        yield row


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put a place, such as a file and line, before any `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def numbered(items: Iterable[Any], name: str, to_record: Callable[[Any], dict[str, Any]] = dict) -> Rows:
    """The rows of a source that has no lines."""

    def checked(item: Any) -> dict[str, Any]:
        check_size(checked_size(record := to_record(item)))
        return record

    return (parse_row(f"{name}, row {number}", item, checked) for number, item in enumerate(items, 1))


def batched(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Consecutive items. A batch ends with the item that brings its size to the limit."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + size(item)) >= limit:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def check_size(characters: int) -> None:
    require(characters <= MAX_CHARACTERS, f"the row has more than {MAX_CHARACTERS:,} characters; split it")


def checked_size(value: Any, limit: int | None = None) -> int:
    """About the number of characters. A value that is nested too deeply, or has far too many items, is refused."""
    size, level, limit = 0, [value], limit or MAX_CHARACTERS
    for _ in range(MAX_DEPTH + 1):
        size += sum(1 + len(item) if isinstance(item, str | bytes) else 1 for item in level)
        if not (nested := [item for item in level if isinstance(item, list | tuple | dict)]):
            return size
        # Before the next level is listed: a few lines of YAML can repeat a list a billion times.
        require(size + sum(map(len, nested)) <= limit, f"the row has more than {limit:,} characters; split it")
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise UserError(TOO_DEEP)
