"""Arrow and Parquet give every object in a column the keys of all the others, with null for those that it lacked."""

from typing import Any

from lit_dlm.data.rows import ArrowRecord


def without_padding(record: dict[str, Any]) -> dict[str, Any]:
    """In JSON a null may be meant, so it stays unless the row shows that it was exported from such a table."""
    lists = [value for value in record.values() if isinstance(value, list)]
    if not isinstance(record, ArrowRecord) and not any(map(_shows_padding, lists)):
        return record
    return {name: _stripped(value, is_column=True) for name, value in record.items()}


def _shows_padding(value: Any) -> bool:
    """By a null where no writer would put one: as a parameter's schema, or as a user's calls."""
    match value:
        case {"role": "user", "tool_calls": None}:
            return True
        case {"properties": dict(properties)} if None in properties.values():
            return True
        case {"role": _}:
            return False
        case dict():
            return any(map(_shows_padding, value.values()))
    return isinstance(value, list) and any(isinstance(item, dict) and _shows_padding(item) for item in value)


def _stripped(value: Any, *, is_column: bool = False) -> Any:
    if isinstance(value, list):
        return [_stripped(item, is_column=is_column) for item in value]
    if not isinstance(value, dict):
        return value
    is_turn = is_column and ("role" in value or "from" in value)  # whose `content` may be null
    return {key: _stripped(item) for key, item in value.items() if item is not None or is_turn}
