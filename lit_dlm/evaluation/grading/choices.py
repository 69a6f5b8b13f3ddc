"""The choice that an answer to a multiple-choice question makes."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from lit_dlm.evaluation.grading.mathematics import last_boxed

_MARKUP = re.compile(r"[*_`$\"]|\\text(?:bf)?|[{}]")
# A and I are also words, so these need a mark after them.
_LETTER = r"\(?([B-HJ-Z](?![\w'’-])|[AI](?=[.):,;]|[ \t]*(?:\n|\Z)| (?:because|since|is|or|and|-) ))"
_STATED = re.compile(rf"(?i:\b(?:answer|choice|option)(?: is|:)[\s:]*(?:option |choice |letter )?){_LETTER}")
_OPENING = re.compile(rf"(?i:option |choice )?{_LETTER}(?:[.):,;]|[ \t]*(?:\n|\Z)| (?:-|is correct|is the correct))")
_LISTED = re.compile(r"^\(?([A-Z])[.)]", re.MULTILINE)
_HEDGE = re.compile(r"[.)]?(?:,| or| and|/) ?\(?[A-Z](?=[.),]|\s*\Z| or | and )")


def chosen_letter(text: str, choices: Sequence[str]) -> str | None:
    """By the letter in a box, stated as the answer, or at the start. Failing that, by the one choice that it quotes.

    An answer that gives several has chosen none.
    """
    text = _MARKUP.sub("", last_boxed(text) or text).strip()
    if len(text) == 1:
        text = text.upper()
    found = next(reversed(list(_STATED.finditer(text))), None)
    if found is None and len(set(_LISTED.findall(text))) <= 1:
        found = _OPENING.match(text)
    if found and (not choices or found[1] in ascii_uppercase[: len(choices)]):
        return None if _HEDGE.match(text, found.end(1)) else found[1]
    said, quoted = _words(text), dict(zip(ascii_uppercase, map(_words, choices), strict=False))
    quoted = {letter: words for letter, words in quoted.items() if words.strip() and words in said}
    # "red" is no choice of its own where it only occurs in "dark red".
    own = [a for a, words in quoted.items() if not any(words in other and a != b for b, other in quoted.items())]
    return own[0] if len(own) == 1 else None


def _words(text: str) -> str:
    return " " + " ".join(re.findall(r"-?\w+(?:[.,]\d+)*", text.lower())) + " "
