"""ShareGPT's turns, {"from": "human", "value": ...}, as chat messages."""

from collections.abc import Mapping

from lit_dlm.data.chat.messages import field_name, parsed, preview
from lit_dlm.errors import UserError

SPEAKERS = {
    "system": ("system",),
    "user": ("human", "user"),
    "assistant": ("gpt", "assistant", "chatgpt", "bard", "bing", "model", "function_call"),
    "tool": ("observation", "tool", "function_response"),
}
_ROLES = {speaker: role for role, speakers in SPEAKERS.items() for speaker in speakers}


def from_sharegpt(turn: object) -> object:
    """Anything that is not such a turn stays as it is."""
    if not isinstance(turn, Mapping):
        return turn
    message = {field_name(key): value for key, value in turn.items()}
    if "role" in message or not {"from", "value"} <= message.keys():
        return turn
    speaker, value = field_name(message.pop("from")), message.pop("value")
    if speaker not in _ROLES:
        raise UserError(f"unknown speaker {preview(speaker)} under `from`; use one of {', '.join(_ROLES)}")
    said = {"tool_calls": parsed(value)} if speaker == "function_call" else {"content": value}
    return {**message, "role": _ROLES[speaker], **said}
