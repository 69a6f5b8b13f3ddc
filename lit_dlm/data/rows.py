"""What a reader yields, and the limits on one row."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lit_dlm.errors import UserError

MAX_CHARACTERS = 100_000_000
# Text has about 4. Far above that a row cannot fit a context, and is refused without the wait for its tokens.
MAX_CHARACTERS_PER_TOKEN = 64
MAX_DEPTH = 100  # well below where `json`, `pickle` and templates run out of stack
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep; flatten it"


class SourceRow(NamedTuple):
    record: dict[str, Any]
    where: str  # for messages: "train.jsonl, line 3"


class BadRow(NamedTuple):
    """A row that cannot be parsed, after which reading can go on."""

    start: str  # of its text
    error: str  # with the file and line

    @classmethod
    def at(cls, where: str, text: str, reason: object) -> "BadRow":
        return cls(text[:200].strip(), f"{where}: {reason}")


def strictly(rows: Iterable[SourceRow | BadRow]) -> Iterator[SourceRow]:
    for row in rows:
        if isinstance(row, BadRow):
            raise UserError(row.error)
        yield row


@contextmanager
def located(row: SourceRow) -> Iterator[None]:
    """Put the row's file and line before any `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{row.where}: {error}") from None


def numbered(
    items: Iterable[Any], name: str, to_record: Callable[[Any], dict[str, Any]] = dict
) -> Iterator[SourceRow | BadRow]:
    """The rows of a source that has no lines."""
    for number, item in enumerate(items, 1):
        where = f"{name}, row {number}"
        try:
            check_size(size_of(record := to_record(item)))
            check_depth(record)
        except UserError as error:
            yield BadRow.at(where, "", error)
        else:
            yield SourceRow(record, where)


def check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise UserError(f"the row has more than {MAX_CHARACTERS:,} characters; split it")


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [item for item in level if isinstance(item, list | dict)]):
            return
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise UserError(TOO_DEEP)


def size_of(value: Any) -> int:
    """About the number of characters."""
    size, pending = 0, [value]
    while pending:
        item = pending.pop()
        size += 1 + len(item) if isinstance(item, str | bytes) else 1
        if isinstance(item, list | dict):
            pending += item.values() if isinstance(item, dict) else item
    return size
