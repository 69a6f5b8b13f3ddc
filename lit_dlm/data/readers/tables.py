"""CSV and TSV, as spreadsheets write them. Every cell stays the text that it is."""

import csv
import logging
from collections import Counter, deque
from collections.abc import Collection, Iterator
from itertools import islice
from typing import IO, NamedTuple

from lit_dlm.data import rows
from lit_dlm.data.chat.values import field_name, preview
from lit_dlm.data.readers.text import check_text, numbered_lines
from lit_dlm.data.rows import BadRow, Rows, SourceRow, located
from lit_dlm.errors import UserError

log = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
HEADER_WITHIN = 20  # lines that are not blank


class _Header(NamedTuple):
    line: int
    names: list[str]
    separator: str
    spaced: bool  # A space follows each separator, and is no part of the cell.

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def table_rows(text: IO[str], name: str, separator: str, fields: Collection[str]) -> Rows:
    """`separator` holds unless the header has another. `fields` are names by which a header is known."""
    csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_CHARACTERS + 2))
    header = _find_header(text, name, separator, fields)
    if header is None:
        return
    text.seek(0)
    lines = (line for _, line in islice(numbered_lines(text), header.line, None))
    number, returned = header.line + 1, deque[str]()

    def feed(taken: list[str]) -> Iterator[str]:
        """Lines for `csv.reader`, which takes as many as one row has."""
        size = 0
        while (line := returned.popleft() if returned else next(lines, None)) is not None:
            taken.append(line)
            rows.check_size((size := size + len(line)) - 1)
            yield line

    while True:
        where, taken = f"{name}, line {number}", list[str]()
        reader = csv.reader(feed(taken), delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
        try:
            if (cells := next(reader, None)) is None:
                return
            check_text("".join(taken))
            if any(cell.strip() for cell in cells):
                yield SourceRow(_record(cells, header), where)
        except csv.Error as error:
            fix = 'a cell that starts with " must end with one, and write those inside it as ""'
            yield BadRow.at(where, written := "".join(taken), f"broken quotes in {preview(written)} ({error}); {fix}")
            # A quote that is never closed has swallowed the rows after it.
            returned.extendleft(reversed(taken[1:]))
            del taken[1:]
        except UserError as error:
            yield BadRow.at(where, "".join(taken), error)
        number += len(taken)


def _record(cells: list[str], header: _Header) -> dict[str, str]:
    if len(cells) != len(header.names):
        raise UserError(
            f"{len(cells)} cell(s), {preview(cells)}, but the header in line {header.line} has {len(header.names)}; "
            f"fill in what is missing, or put quotes around a cell that holds {header.separator!r} or a line break"
        )
    named = enumerate(zip(header.names, cells, strict=True), 1)
    return {name or f"column {number}": cell for number, (name, cell) in named if name or cell.strip()}


def _find_header(text: IO[str], name: str, separator: str, fields: Collection[str]) -> _Header | None:
    """The first line, unless a later one is unlike any row of data: all names of fields, or one and more cells."""
    leading = ((number, line) for number, line in numbered_lines(text) if line.strip(f"{SEPARATORS} \n"))
    above: list[_Header] = []
    for number, line in islice(leading, HEADER_WITHIN):
        if above and len(line) > rows.MAX_CHARACTERS:
            break
        with located(f"{name}, line {number}"):
            rows.check_size(len(line))
        splits = [_split(number, line, candidate) for candidate in dict.fromkeys(separator + SEPARATORS)]
        known, header = max(
            ((any(field_name(cell) in fields for cell in split.names), split) for split in splits),
            key=lambda pair: (pair[0], pair[1].width),
        )
        only_fields = all(field_name(cell) in fields for cell in header.names if cell)
        if known and (only_fields or all(other.width < header.width for other in above)):
            if above:
                log.warning(f"{name}: the header is in line {number}; passing over {len(above)} line(s) above it.")
            return _checked(header, name)
        above.append(header)
    return _checked(above[0], name) if above else None


def _split(number: int, line: str, separator: str) -> _Header:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    spaced = line.count(f"{separator} ") >= len(cells) - 1 > 0
    return _Header(number, [cell.strip() for cell in cells], separator, spaced)


def _checked(header: _Header, name: str) -> _Header:
    with located(f"{name}, line {header.line}"):
        check_text(header.separator.join(header.names))
        if twice := [column for column, count in Counter(header.names).items() if column and count > 1]:
            raise UserError(f"the header has {preview(twice[0])} twice; rename one of the columns")
    return header
