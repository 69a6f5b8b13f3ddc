"""JSON Lines, one JSON array, or indented objects. They are parsed as text, so that no value changes type."""

import json
import re
from collections import Counter
from typing import IO, Any

from lit_dlm.data.chat.values import preview
from lit_dlm.data.readers.text import check_text, line_rows
from lit_dlm.data.rows import MAX_DEPTH, TOO_DEEP, BadRow, Rows, SourceRow, check_size, checked_size
from lit_dlm.errors import UserError

_CHUNK = 1 << 16
_LONGEST_LITERAL = 16  # such as -Infinity, or an escaped surrogate pair
_NOT_SPACE = re.compile(r"\S")
_STRUCTURE = re.compile(r'["\\\n\[\]{},]')
_INDENTED = re.compile(r'\{[ \t]*\n\s*"')
_ANY = re.compile(".", re.DOTALL)


class _WrittenFloat(float):
    """A number that remembers its spelling, so that an answer of 1.50 is not learnt as 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return str(self.text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of two values."""
    if len(fields := dict(pairs)) < len(pairs):
        [(twice, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise UserError(f"an object has the key {preview(twice)} twice; keep one of them")
    return fields


_DECODER = json.JSONDecoder(parse_float=_WrittenFloat, object_pairs_hook=_object)


def json_rows(text: IO[str], name: str) -> Rows:
    walker = _Array(text, name)
    is_array, is_indented = walker.peek() == "[", walker.is_at(_INDENTED)
    text.seek(0)
    if is_array or is_indented:
        return _Array(text, name).rows() if is_array else _Array(text, name).objects()
    return line_rows(text, name, _parse_line)


def _parse_line(line: str) -> dict[str, Any]:
    try:
        return _record(_DECODER.decode(line), line)
    except (ValueError, RecursionError) as error:
        raise UserError(_reason(error)) from None


def _record(value: Any, text: str) -> dict[str, Any]:
    if text.count("[") + text.count("{") > MAX_DEPTH:
        checked_size(value)
    if not isinstance(value, dict):
        raise UserError(f'a row must be an object, like {{"prompt": ...}}, not {preview(value)}')
    return value


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        return _invalid(f"{error.msg.removesuffix(' at')} at {repr(found) if found else 'the end'}")
    if isinstance(error, RecursionError):
        return TOO_DEEP
    return str(error) if isinstance(error, UserError) else _invalid("a number has too many digits")


def _invalid(reason: str) -> str:
    return f"not valid JSON ({reason}); write one object on each line, or one array of them"


class _Array:
    """Walks a JSON array without holding all of it."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._position, self._line = "", 0, 1

    def rows(self) -> Rows:
        self._take("[")
        while self.peek() != "]":
            yield (row := self._row())
            if isinstance(row, BadRow) and not self._skip_item():
                raise UserError(row.error)  # Nothing says where the next row begins.
            if self.peek() != "]":
                self._take(",")
        self._take("]")
        if self.peek():
            raise UserError(f"{self._where()}: {_invalid('text follows the array')}")

    def objects(self) -> Rows:
        """Those that follow each other with no array around them, as `jq` prints them."""
        while self.peek():
            yield (row := self._row())
            if isinstance(row, BadRow):
                raise UserError(row.error)

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.match(self._buffer, self._position))

    def peek(self, wanted: re.Pattern[str] = _NOT_SPACE) -> str:
        """Move to the next such character and return it, or "" at the end."""
        while not (found := wanted.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise UserError(f"{self._where()}: {_invalid(f'Expecting {character!r} or the end of the array')}")
        self._advance(self._position + 1)

    def _row(self) -> SourceRow | BadRow:
        """Moves past a good row only."""
        try:
            value, end = self._decode()
            row = SourceRow(_record(value, check_text(self._buffer[self._position : end])), self._where())
        except (ValueError, RecursionError) as error:
            lines = self._buffer.count("\n", self._position, getattr(error, "pos", 0))
            return BadRow.at(self._where(lines), self._buffer[self._position : self._position + 200], _reason(error))
        self._advance(end)
        return row

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                if not error.msg.startswith("Unterminated") and error.pos < len(self._buffer) - _LONGEST_LITERAL:
                    raise
                check_size(len(self._buffer) - self._position)
                if not self._read_more():
                    raise

    def _skip_item(self) -> bool:
        """Move to the end of an item by its brackets alone. False if they never close."""
        depth, in_string = 0, False
        while mark := self.peek(_STRUCTURE):
            if not in_string and depth <= 0 and mark in ",]":
                return True
            self._advance(self._position + 1)
            if mark == "\\":
                if self.peek(_ANY):
                    self._advance(self._position + 1)
            elif mark in '"\n':
                in_string = mark == '"' and not in_string  # No string goes on in the next line.
            elif not in_string:
                depth += (mark in "[{") - (mark in "]}")
        return False

    def _read_more(self) -> bool:
        rest = self._buffer[self._position :]
        # Doubling keeps the time linear when one item spans many chunks.
        if more := self._text.read(max(_CHUNK, len(rest))):
            self._buffer, self._position = rest + more, 0
        return bool(more)

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _where(self, lines_on: int = 0) -> str:
        return f"{self._name}, line {self._line + lines_on}"
