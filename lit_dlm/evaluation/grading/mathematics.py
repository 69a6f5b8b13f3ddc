"""Whether two numbers or formulas are the same. Plain numbers are compared exactly, and all else by math-verify."""

import logging
import re
import threading
from fractions import Fraction

NUMBER = re.compile(
    r"(?:(?<![\w)])[-−])?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/0*[1-9]\d*)?"
)
LONGEST_FORMULA = 1000  # characters
SECONDS = 5  # for each of parsing and comparing

_FORMULA_SIGN = re.compile(r"\\[a-zA-Z]|\^|\d\s*[-+*/=,]\s*[-\d(]|[a-z]\s*[+=]")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3}")
# Powers of powers, long exponents and factorials, which can take for ever to evaluate.
_HUGE = re.compile(r"(?:\^|\*\*).*(?:\^|\*\*)|(?:\^|\*\*|\de)\W*\d{4}|!|binom", re.DOTALL)


def is_mathematics(text: str) -> bool:
    """Whether all of it is a formula."""
    return bool(_FORMULA_SIGN.search(text)) and not _WORD.search(re.sub(r"\\(?:text|begin|end)\{[^{}]*\}", "", text))


def last_boxed(text: str) -> str:
    """What the last \\boxed{...} holds, or nothing if it is not closed."""
    start = text.rfind("\\boxed{")
    inside, depth = text[start + len("\\boxed{") :][:LONGEST_FORMULA] if start >= 0 else "", 1
    for place, character in enumerate(inside):
        if not (depth := depth + (character == "{") - (character == "}")):
            return inside[:place].strip()
    return ""


def are_equal(expected: str, given: str) -> bool:
    if not given or expected == given or max(len(expected), len(given)) > LONGEST_FORMULA:
        return expected == given
    if NUMBER.fullmatch(expected) and NUMBER.fullmatch(given):
        return _value(expected) == _value(given)
    import math_verify  # It brings sympy, which takes a second.

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    # Its time limit is a signal, which only the main thread can have.
    seconds = SECONDS if threading.current_thread() is threading.main_thread() else None
    if seconds is None and _HUGE.search(given):
        return "".join(expected.split()) == "".join(given.split())
    gold, answer = (
        math_verify.parse(f"\\boxed{{{one.strip('$')}}}", parsing_timeout=seconds) for one in (expected, given)
    )
    return bool(math_verify.verify(gold, answer, timeout_seconds=seconds))


def _value(number: str) -> Fraction:
    above, _, below = number.replace(",", "").replace("$", "").replace("−", "-").partition("/")
    return Fraction(above) / int(below or 1)
