"""The one form of a chat message that templates and all later code see."""

from collections.abc import Mapping
from typing import Any

from lit_dlm.data.chat.tools import standard_call
from lit_dlm.data.chat.values import as_text, as_weight, field_name, is_blank, parsed, preview
from lit_dlm.data.rows import checked_size
from lit_dlm.errors import UserError, require

#: `role` and a string `content`. Perhaps `reasoning_content`, `tool_calls`, `tool_call_id`, `name` and `weight`.
Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
MESSAGE_KEYS = ("role", "content", "tool_calls", "tool_call_id", "name", "reasoning_content", "weight")
MAX_MESSAGES = 2000  # Each answer is rendered with all before it, so the work grows with the square.

_OTHER_ROLES = {"function": "tool", "ipython": "tool"}
_SAYING_KEYS = ("content", "tool_calls", "function_call", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# Each trainer has a name of its own for "learn this turn".
_WEIGHT_KEYS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training")
_REFUSED = {
    **dict.fromkeys(("image", "images", "audio", "video", "videos"), "only text can be read"),
    **dict.fromkeys(("train_detail", "training_detail"), "a turn is learnt whole or not at all"),
    "mask": "it means opposite things in different data sets; write `weight: 0` on the turns not to learn",
}
_KNOWN_KEYS = {*MESSAGE_KEYS, *_SAYING_KEYS, *_REASONING_KEYS, *_WEIGHT_KEYS, *_REFUSED, "masked"}


def standard_messages(messages: object) -> list[Message]:
    """Copies in the one form."""
    checked_size(messages)
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError(f"`messages` must be a list of at least one message, not {preview(messages)}")
    require(len(messages) <= MAX_MESSAGES, f"the conversation has more than {MAX_MESSAGES:,} messages; split it")
    return [_standard_message(message) for message in messages]


def says_something(message: Message) -> bool:
    return bool(message["content"].strip() or "tool_calls" in message or message.get("reasoning_content"))


def is_answer(message: Message) -> bool:
    """Whether it is an assistant's turn that the data does not mark as one to pass over."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _standard_message(given: object) -> Message:
    if isinstance(given, Mapping):
        given = _standard_keys(given)
    if not isinstance(given, Mapping) or "role" not in given or not given.keys() & {*_SAYING_KEYS, *_REASONING_KEYS}:
        raise UserError(f"a message needs `role` and `content`, but one is {preview(given)}")
    role = _OTHER_ROLES.get(role := field_name(given["role"]), role)
    if role not in ROLES:
        raise UserError(f"unknown role {preview(given['role'])}; use one of {', '.join(ROLES)}")
    # Parquet and Arrow fill in null for every key that some other message has.
    message = {key: value for key, value in given.items() if value is not None} | {"role": role}
    for key in message.keys() & _REFUSED.keys():
        require(is_blank(message[key]), f"a message has `{key}`, and {_REFUSED[key]}")
    message["content"], thought = _text_and_thought(
        message.get("content") or message.pop("refusal", given.get("content"))
    )
    thoughts = [thought, *(as_text(message.pop(key), key) for key in _REASONING_KEYS if key in message)]
    if reasoning := "\n".join(dict.fromkeys(filter(None, thoughts))):
        message["reasoning_content"] = reasoning
    newer, older = parsed(message.pop("tool_calls", None)), parsed(message.pop("function_call", None))
    if calls := newer or older:
        require(role == "assistant", "only an assistant message can have `tool_calls`")
        message["tool_calls"] = [standard_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    weights = [as_weight(message.pop(key), key) for key in _WEIGHT_KEYS if key in message]
    weights += [1 - as_weight(message.pop("masked"), "masked")] if "masked" in message else []
    require(len(set(weights)) <= 1, "a message's keys disagree on whether it is learnt; keep `weight` alone")
    return message | ({"weight": weights[0]} if weights else {})


def _standard_keys(message: Mapping[Any, Any]) -> Message:
    renamed = {field_name(key) if field_name(key) in _KNOWN_KEYS else key: value for key, value in message.items()}
    if len(renamed) < len(message):
        raise UserError(f"a message has two spellings of one key, among {preview(list(message))}; keep one of them")
    return renamed


def _text_and_thought(content: object) -> tuple[str, str]:
    if not isinstance(content, list | tuple):
        return "" if content is None else as_text(content, "content"), ""
    texts: dict[str, list[str]] = {"text": [], "thinking": []}
    for part in content:
        kind = part.get("type") or "text" if isinstance(part, Mapping) else None
        if isinstance(part, str):
            texts["text"].append(part)
        elif kind in ("text", "thinking") and kind in part:
            # Mistral's API has parts within a thought.
            is_nested = isinstance(part[kind], list)
            texts[kind].append(_text_and_thought(part[kind])[0] if is_nested else as_text(part[kind], kind))
        else:
            raise UserError(f'only parts like {{"type": "text", "text": ...}} can be read; remove {preview(part)}')
    return "".join(texts["text"]), "".join(texts["thinking"])
