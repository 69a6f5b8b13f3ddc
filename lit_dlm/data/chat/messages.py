"""Chat messages as people store them, brought to the one form that chat templates expect."""

import json
import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from lit_dlm.data.rows import TOO_DEEP, checked_size
from lit_dlm.errors import UserError, require

Message = dict[str, Any]
Tools = Sequence[Mapping[str, Any]]

ROLES = ("system", "developer", "user", "assistant", "tool")
MESSAGE_KEYS = ("role", "content", "tool_calls", "tool_call_id", "name", "reasoning_content")
MAX_MESSAGES = 2000  # Each answer is rendered with all before it, so the work grows with the square.


def field_name(name: object) -> str:
    return str(name).strip().lower()


def as_text(value: object, name: str) -> str:
    """A string as it is, or a number as it is written."""
    is_missing = isinstance(value, float) and math.isnan(value)
    if is_missing or isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
        raise UserError(f"`{name}` must be text, not {preview(value)}")
    return str(value)


def preview(value: object) -> str:
    """The start of a value, on one line, for an error message."""
    start = json.dumps(value, default=repr, ensure_ascii=False)[:61]
    text = "".join(character if character.isprintable() else json.dumps(character)[1:-1] for character in start)
    return text if len(text) <= 60 else text[:57] + "..."


def standard_messages(messages: object) -> list[Message]:
    """Copies in which `content` is a string, and tool calls are {"function": {"name", "arguments"}}."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError(f"`messages` must be a list of at least one message, not {preview(messages)}")
    require(len(messages) <= MAX_MESSAGES, f"the conversation has more than {MAX_MESSAGES:,} messages; split it")
    return [_standard_message(message) for message in messages]


def standard_tools(tools: object) -> Tools | None:
    """A list of JSON schemas. Tables often store it as one JSON string."""
    tools = parsed(tools)
    if tools is None or tools == "":
        return None
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
        raise UserError(f"`tools` must be a list of JSON schemas, not {preview(tools)}")
    return [dict(tool) for tool in tools]


def says_something(message: Message) -> bool:
    return bool(message["content"].strip() or "tool_calls" in message or message.get("reasoning_content"))


def _standard_message(given: object) -> Message:
    if isinstance(given, Mapping):
        given = _standard_keys(given)
    if not isinstance(given, Mapping) or "role" not in given or not {"content", "tool_calls"} & given.keys():
        raise UserError(f"a message needs `role` and `content`, but one is {preview(given)}")
    role = str(given["role"]).strip().lower()
    if role not in ROLES:
        raise UserError(f"unknown role {preview(given['role'])}; use one of {', '.join(ROLES)}")
    # Parquet and Arrow fill in null for every key that some other message has.
    message = {key: value for key, value in given.items() if value is not None} | {"role": role}
    require("function_call" not in message, "`function_call` is not read; write it under `tool_calls`")
    message["content"] = _content_text(message.get("content", ""))
    if calls := parsed(message.pop("tool_calls", None)):
        require(role == "assistant", "only an assistant message can have `tool_calls`")
        message["tool_calls"] = [_standard_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _standard_keys(message: Mapping[Any, Any]) -> Message:
    renamed = {field_name(key) if field_name(key) in MESSAGE_KEYS else key: value for key, value in message.items()}
    if len(renamed) < len(message):
        raise UserError(f"a message has two spellings of one key, among {preview(list(message))}; keep one of them")
    return renamed


def _content_text(content: object) -> str:
    if isinstance(content, list | tuple):
        return "".join(_part_text(part) for part in content)
    return as_text(content, "content")


def _part_text(part: object) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping) and "text" in part and part.get("type", "text") == "text":
        return as_text(part["text"], "text")
    raise UserError(f'only parts like {{"type": "text", "text": ...}} can be read; remove {preview(part)}')


def _standard_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UserError(f"a tool call needs a function's `name`, but one is {preview(call)}")
    # APIs record arguments as a JSON string, which a template would quote a second time.
    arguments = parsed(function.get("arguments") or {})
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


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
