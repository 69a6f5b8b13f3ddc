"""Whether an answer is right."""

import re
from fractions import Fraction

MARKER = "####"
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-−])?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/0*[1-9]\d*)?"
)


def is_correct(text: str, reference: str) -> bool:
    """A reference that is a number, or ends in `#### <number>` as in GSM8K, is matched by the number after the
    answer's first `####`, or else by its last number. Any other must be equal, apart from spacing."""
    expected = reference.rpartition(MARKER)[2].strip()
    if not _NUMBER.fullmatch(expected):
        return text.rpartition(MARKER)[2].split() == expected.split()
    _, marker, after = text.partition(MARKER)
    found = _NUMBER.findall(after)[:1] if marker else _NUMBER.findall(text)[-1:]
    return bool(found) and _value(found[0]) == _value(expected)


def _value(number: str) -> Fraction:
    above, _, below = number.replace(",", "").replace("$", "").replace("−", "-").partition("/")
    return Fraction(above) / int(below or 1)
