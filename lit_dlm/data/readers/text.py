"""A file's text. Bytes that do not decode are kept as escapes, so that they cost only the row that has them."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import IO, Any

from lit_dlm.data import rows
from lit_dlm.errors import UserError

_UNDECODED = re.compile("[\udc80-\udcff]")  # what errors="surrogateescape" makes of a bad byte


def open_text(binary: IO[bytes], encoding: str | None = None) -> IO[str]:
    """UTF-8, -16 or -32, unless an encoding is given. Nothing in a file tells the older encodings apart."""
    head = binary.read(4)
    binary.seek(0)
    name = codecs.lookup(encoding or json.detect_encoding(head)).name
    return io.TextIOWrapper(binary, "utf-8-sig" if name == "utf-8" else name, errors="surrogateescape")


def numbered_lines(text: IO[str]) -> Iterator[tuple[int, str]]:
    """Of a line above the limit, only enough for `check_text` to refuse it."""
    most = rows.MAX_CHARACTERS + 2
    for number in count(1):
        if not (line := text.readline(most)):
            return
        # Files that were joined end to end have a byte-order mark at each seam.
        yield number, line.removeprefix("\ufeff")
        while len(line) == most and not line.endswith("\n"):
            line = text.readline(most)


def line_rows(text: IO[str], name: str, parse: Callable[[str], dict[str, Any]]) -> rows.Rows:
    """A row for each line that is not blank."""
    for number, line in numbered_lines(text):
        if line.strip():
            yield rows.parse_row(f"{name}, line {number}", line, lambda line: parse(check_text(line)))


def check_text(text: str) -> str:
    rows.check_size(len(text) - text.endswith("\n"))
    if bad := undecoded(text):
        raise UserError(f"{bad[1]}; save the file as UTF-8, or name its encoding, as in --data.encoding cp1252")
    return text


def undecoded(text: str) -> tuple[int, str] | None:
    """The number of lines before the first byte that did not decode, and a description of it."""
    if text.isascii() or not (bad := _UNDECODED.search(text)):
        return None
    around = " ".join(_UNDECODED.sub("?", text[max(0, bad.start() - 15) : bad.end() + 15]).split())
    return text.count("\n", 0, bad.start()), f"the byte {ord(bad[0]) & 0xFF:#x} in {around!r} cannot be decoded"
