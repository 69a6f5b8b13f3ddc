"""One field's name or value, however a file or a table has spelt it."""

import json
import math
from decimal import Decimal
from typing import Any

from lit_dlm.data.rows import TOO_DEEP, checked_size
from lit_dlm.errors import UserError

_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def field_name(name: object) -> str:
    return str(name).strip().lower()


def as_text(value: object, name: str) -> str:
    """A string as it is, or a number as it is written."""
    is_missing = isinstance(value, float) and math.isnan(value)
    if is_missing or isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
        raise UserError(f"`{name}` must be text, not {preview(value)}")
    return str(value)


def as_texts(value: Any, name: str) -> list[str]:
    texts = parsed(value)
    if not isinstance(texts, list) or not texts:
        raise UserError(f"`{name}` must be a list of texts, not {preview(value)}")
    return [as_text(text, name) for text in texts]


def as_weight(value: Any, name: str) -> float:
    """A number, with 1 for true and 0 for false."""
    try:
        return _TRUTH[field_name(value)] if field_name(value) in _TRUTH else float(value)
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"`{name}` must be 0 or 1, not {preview(value)}") from None


def is_blank(value: object) -> bool:
    """Whether it is what a table or an export has in place of a missing value."""
    return value is None or value in ([], {}) or (isinstance(value, str) and value.strip() in ("", "[]", "{}"))


def preview(value: object) -> str:
    """The start of a value, on one line, for an error message."""
    start = json.dumps(value, default=repr, ensure_ascii=False)[:61]
    text = "".join(character if character.isprintable() else json.dumps(character)[1:-1] for character in start)
    return text if len(text) <= 60 else text[:57] + "..."


def parsed(value: object) -> Any:
    """What a JSON string holds, as in a table's cell. Anything else stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        held = json.loads(value)
    except ValueError:
        return value
    except RecursionError:
        raise UserError(TOO_DEEP) from None
    checked_size(held)
    return held
