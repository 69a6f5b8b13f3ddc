"""Multiple-choice questions, as ARC, MMLU and their like store them."""

import re
from collections.abc import Mapping
from itertools import takewhile
from string import ascii_uppercase
from typing import Any, NamedTuple

from lit_dlm.data.chat.values import as_text, as_texts, field_name, is_blank, parsed, preview
from lit_dlm.errors import UserError, require

_COLUMN_PREFIXES = ("", "option_", "option ", "choice_", "choice ")
_LETTER_ONLY = "Answer with the letter only."


class Choices(NamedTuple):
    texts: list[str]
    labels: list[str]  # as the row's answer names them

    @classmethod
    def of(cls, value: Any) -> "Choices":
        """From a list, from ARC's {"text": [...], "label": [...]} or its transpose, or from {"A": ..., "B": ...}."""
        labels = None
        match value := parsed(value):
            case {"text": texts, "label": labels}:
                pass
            case dict():
                texts, labels = list(value.values()), list(value)
            case [{"text": _, "label": _}, *_] if all(isinstance(one, dict) for one in value):
                texts, labels = ([one.get(key) for one in value] for key in ("text", "label"))
            case texts:
                pass
        texts = as_texts(texts, "choices")
        require(len(texts) <= len(ascii_uppercase), f"there are {len(texts)} `choices`, and only 26 letters for them")
        labels = list(ascii_uppercase[: len(texts)]) if labels is None else as_texts(labels, "label")
        require(len(labels) == len(texts), f"there are {len(texts)} `choices`, and {len(labels)} labels for them")
        return cls(texts, labels)

    def ask(self, question: str, *, letter_only: bool) -> str:
        """The question with its lettered choices, unless it lists them already."""
        lettered = list(zip(ascii_uppercase, self.texts, strict=False))
        if len(lettered) > 1 and all(re.search(rf"\b{a}[.):]\s*{re.escape(text)}", question) for a, text in lettered):
            return question
        lines = [f"{letter}. {text}" for letter, text in lettered]
        return "\n".join([question, *lines, *[_LETTER_ONLY] * letter_only])

    def letter_of(self, answer: Any, name: str) -> str | None:
        """Of the choice that an answer names by its label, its index from 0 or its text. None for any other text."""
        given = as_text(answer, name).strip()
        labels, texts = list(map(field_name, self.labels)), [text.strip() for text in self.texts]
        is_number = bool(re.fullmatch(r"-?\d{1,9}(\.0)?", given))  # pandas makes floats of a column with a gap
        index = int(float(given)) if is_number and 0 <= float(given) < len(texts) else None
        if name != "gold" and given.lower() in labels:
            return ascii_uppercase[labels.index(given.lower())]
        if name != "gold" and given in texts and (isinstance(answer, str) or index is None):
            require(
                index is None or texts[index] == given,
                f"`{name}` is {given}, which is both one choice's text and another's index; give the letter, "
                f"or say that it is an index with --data.fields '{{gold: {name}}}'",
            )
            return ascii_uppercase[texts.index(given)]
        if index is None and (is_number or name == "gold" or (len(given) == 1 and given.isalpha())):
            kind = "index" if name == "gold" else "letter or the index"
            raise UserError(
                f"`{name}` must be the {kind} of a choice, from 0 to {len(texts) - 1}, not {preview(given)}"
            )
        return None if index is None else ascii_uppercase[index]


def choice_columns(fields: Mapping[str, Any], answer: Any) -> list[str]:
    """The names of a table's columns A, B, C, ..., if they hold choices. An `a` and a `b` might be anything."""
    for prefix in _COLUMN_PREFIXES:
        names = (prefix + letter for letter in ascii_uppercase.lower())
        filled = list(takewhile(lambda name: not is_blank(fields.get(name)), names))
        if len(filled) >= (2 if prefix or field_name(answer) in filled else 4):
            return filled
    return []
