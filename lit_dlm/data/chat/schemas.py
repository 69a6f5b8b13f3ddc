"""What a row is, told by its fields."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from string import ascii_uppercase
from typing import Any, NamedTuple

from lit_dlm.data.chat.messages import (
    MESSAGE_KEYS,
    Message,
    Tools,
    as_text,
    field_name,
    parsed,
    preview,
    standard_messages,
    standard_tools,
)
from lit_dlm.data.chat.sharegpt import from_sharegpt
from lit_dlm.errors import UserError, require


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: Tools | None


@dataclass(frozen=True)
class Exchange:
    prompt: str
    answer: str | None
    tools: Tools | None
    follow_ups: tuple[str, ...] = ()


@dataclass(frozen=True)
class Prediction:
    """A line that `predict` wrote."""

    prompt_token_ids: list[int]
    token_ids: list[int]
    text: str


Content = Text | Conversation | Exchange | Prediction
Shape = tuple[str, ...]


class Recognised(NamedTuple):
    shape: str
    content: Content
    unread: list[str]  # the row's other fields
    choices: tuple[str, ...] = ()  # of a multiple-choice question


_TEXT = ("text",)
_PREDICTION = ("prompt_token_ids", "token_ids", "text")
_CHOICES = ("query", "choices", "gold")
_SHAREGPT = (("conversations",), ("conversation",))
_CHATS = (("messages",), *_SHAREGPT)
_USUAL = (
    _PREDICTION,
    ("messages",),
    ("prompt", "completion"),
    ("question", "answer"),
    ("prompt", "answer"),
    ("prompt", "response"),
)
_OTHERS = (*_SHAREGPT, ("instruction", "output"), _CHOICES)
_NO_ANSWER = (("turns",), ("prompt",), ("question",), ("instruction",))
# The first match wins. Of a row with both `prompt` and `text`, each use takes the field that can serve it.
# Beside a chat's fields, as in Alpaca, `text` is that chat written out, answer and all.
# A program is no reference for `test`, which compares text.
_FOR_TRAINING = (*_USUAL, *_OTHERS, _TEXT, ("prompt", "canonical_solution"), *_NO_ANSWER)
_FOR_PROMPTS = (*_USUAL, *_OTHERS, *_NO_ANSWER, _TEXT)

# Fields that a row may lack. A shape reads those that belong to its format, and any that the mapping names.
_OPTIONAL = ("system", "history", "input", "tools")
_OWN_OPTIONAL = {"instruction": _OPTIONAL, "conversations": ("system", "tools"), "conversation": ("system", "tools")}

KNOWN_FIELDS = frozenset(chain(*_FOR_TRAINING))
_MOST_UNREAD = 12


def check_mapping(mapping: object) -> None:
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) and name for name in mapping.values()):
        raise UserError(f"data.fields must be like {{prompt: problem, answer: solution}}, not {preview(mapping)}")
    require(
        any(set(mapping) <= {*shape, *_optional_for(shape)} for shape in _FOR_TRAINING),
        f"data.fields has the keys {', '.join(map(str, mapping))}; they must be of one of {_listed(_FOR_TRAINING)}, "
        f"and for chat perhaps {', '.join(_OPTIONAL)}. The values are your file's names",
    )


def is_failed_prediction(record: dict[str, Any]) -> bool:
    """Whether `predict` wrote this line for a prompt that it could not answer."""
    return bool(record.get("error")) and "prompt_token_ids" in record and not record.get("token_ids")


def recognise(record: dict[str, Any], mapping: Mapping[str, str] | None, *, as_prompts: bool) -> Recognised:
    mapping = mapping or {}
    # pandas writes NaN for a missing value.
    record = {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in record.items()}
    fields = {field_name(name): value for name, value in record.items() if value is not None}
    fields |= {ours: named_field(record, theirs, optional=ours in _OPTIONAL) for ours, theirs in mapping.items()}
    fields = {name: value for name, value in fields.items() if value is not None}
    if mapping.keys() == {"text"}:
        fields.setdefault("text", "")  # Counted as empty, as with `text_field`.
    shape = _shape(record, fields, mapping, as_prompts)
    optional = [name for name in _optional_for(shape) if name in (*_OWN_OPTIONAL.get(shape[0], ["tools"]), *mapping)]
    if len(fields) < len(record) + len(mapping):
        for name in (name for name in shape if name not in mapping):
            named_field(record, name, exact_wins=False)
    content = _content(shape, {name: fields[name] for name in (*shape, *optional) if name in fields})
    read = {field_name(mapping.get(name, name)) for name in (*shape, *optional, "answer_pattern")}
    unread = [name for name, value in record.items() if value is not None and field_name(name) not in read]
    if isinstance(content, Conversation):
        unread += [
            f"{key} (of a message)" for message in content.messages for key in message if key not in MESSAGE_KEYS
        ]
    choices = tuple(_texts(fields["choices"], "choices")) if shape == _CHOICES else ()
    return Recognised("turns (the first only)" if shape == ("turns",) else "/".join(shape), content, unread, choices)


def characters_of(content: Content) -> int:
    """Of its text, before any template."""
    match content:
        case Conversation(messages):
            return sum(len(message["content"]) for message in messages)
        case Exchange(prompt, answer):
            return len(prompt) + len(answer or "")
        case _:
            return len(content.text)


def named_field(record: dict[str, Any], name: str, *, optional: bool = False, exact_wins: bool = True) -> Any:
    """The value of a field, in any letter case."""
    if exact_wins and name in record:
        return record[name]
    values = [value for key, value in record.items() if field_name(key) == field_name(name)]
    if not values and not optional:
        raise UserError(f"there is no field {preview(name)}, which the data settings name; found {_found(record)}")
    values = [value for value in values if value is not None]
    require(len(values) <= 1, f"several fields are spelt like `{name}`; keep one of them")
    return values[0] if values else None


def with_unread(earlier: list[str], later: list[str]) -> list[str]:
    """A source's first few. Its rows could all have names of their own."""
    return list(dict.fromkeys(earlier + later))[:_MOST_UNREAD] if later else earlier


def describe_unread(source: str, unread: list[str]) -> str:
    return f"{source}: fields that are not read: {', '.join(map(preview, unread))}. data.fields can name others."


def _shape(record: dict[str, Any], fields: dict[str, Any], mapping: Mapping[str, str], as_prompts: bool) -> Shape:
    shapes = _FOR_PROMPTS if as_prompts else _FOR_TRAINING
    mapped = mapping.keys() & fields.keys()
    complete = (shape for shape in shapes if all(name in fields for name in shape))
    shape = next((shape for shape in complete if mapped <= {*shape, *_optional_for(shape)}), None)
    if shape is None or (shape in _NO_ANSWER and not as_prompts):
        known = _listed(tuple(shape for shape in shapes if as_prompts or shape not in _NO_ANSWER))
        problem = "no known fields" if shape is None else "a prompt with no answer to learn"
        raise UserError(
            f"{problem}: found {_found(record)}; a row needs one of {known}, "
            "or name yours, as in --data.fields '{prompt: problem, answer: solution}'"
        )
    return shape


def _optional_for(shape: Shape) -> Shape:
    if shape in (_TEXT, _PREDICTION):
        return ()
    if shape == ("turns",):
        return ("tools",)
    return ("system", "tools") if shape in _CHATS else _OPTIONAL


def _found(record: dict[str, Any]) -> str:
    names = [preview(name) + (" (null)" if value is None else "") for name, value in record.items()]
    return ", ".join(names[:30]) or "none"


def _listed(shapes: tuple[Shape, ...]) -> str:
    return ", ".join("/".join(shape) for shape in shapes)


def _content(shape: Shape, fields: dict[str, Any]) -> Content:
    if shape == _TEXT:
        return Text(as_text(fields["text"], "text"))
    if shape == _PREDICTION:
        prompt, answer = parsed(fields["prompt_token_ids"]), parsed(fields["token_ids"])
        require(isinstance(prompt, list) and isinstance(answer, list), "token ids must be lists of integers")
        return Prediction(prompt, answer, as_text(fields["text"], "text"))
    tools = standard_tools(fields.get("tools"))
    if shape == ("turns",):
        first, *later = _texts(fields["turns"], "turns")
        return Exchange(first, None, tools, tuple(later))
    opening = _opening(fields)
    if shape in _CHATS:
        turns = parsed(fields[shape[0]])
        messages = standard_messages(list(map(from_sharegpt, turns)) if isinstance(turns, list) else turns)
        # Some exports have the system message in both places.
        return Conversation(messages if messages[:1] == opening else opening + messages, tools)
    prompt, *answer = _multiple_choice(fields) if shape == _CHOICES else (as_text(fields[name], name) for name in shape)
    if (detail := as_text(fields.get("input", ""), "input")).strip():
        prompt = f"{prompt}\n\n{detail}" if prompt.strip() else detail
    if not opening:
        return Exchange(prompt, answer[0] if answer else None, tools)
    require(prompt.strip(), "the prompt is empty; give it some text")
    require(not answer or answer[0].strip() or not fields.get("history"), "the answer after `history` is empty")
    return Conversation(standard_messages(opening + _exchanged([prompt, *answer])), tools)


def _opening(fields: dict[str, Any]) -> list[Message]:
    """The messages before the prompt. `history` is a list of [prompt, answer]."""
    system = as_text(fields.get("system", ""), "system")
    messages = [{"role": "system", "content": system}] if system.strip() else []
    history = parsed(fields.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError(f"`history` must be a list of [prompt, answer], not {preview(history)}")
    return messages + [message for pair in history for message in _exchanged(_texts(pair, "history"))]


def _exchanged(texts: list[str]) -> list[Message]:
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=False)]


def _multiple_choice(fields: dict[str, Any]) -> list[str]:
    """The question with its lettered choices, and the right letter."""
    choices, gold = _texts(fields["choices"], "choices"), as_text(fields["gold"], "gold").strip()
    require(len(choices) <= len(ascii_uppercase), f"there are {len(choices)} `choices`, and only 26 letters for them")
    letters = {str(index): letter for index, letter in enumerate(ascii_uppercase[: len(choices)])}
    require(gold in letters, f"`gold` must be the index of a choice, from 0 to {len(choices) - 1}, not {preview(gold)}")
    lines = [f"{letter}. {choice}" for letter, choice in zip(letters.values(), choices, strict=True)]
    return ["\n".join([as_text(fields["query"], "query"), *lines, "Answer with the letter only."]), letters[gold]]


def _texts(value: Any, name: str) -> list[str]:
    texts = parsed(value)
    if not isinstance(texts, list) or not texts:
        raise UserError(f"`{name}` must be a list of texts, not {preview(value)}")
    return [as_text(text, name) for text in texts]
