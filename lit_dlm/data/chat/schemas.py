"""What a row is, told by its fields."""

import math
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

from lit_dlm.data.chat.assembling import EXTRAS, OTHER_NAMES, chat_of, exchange_of, prediction_of
from lit_dlm.data.chat.choices import choice_columns
from lit_dlm.data.chat.content import Content, Conversation, Text
from lit_dlm.data.chat.marks import MARKS, is_wanted, refusal, refuse_unreadable
from lit_dlm.data.chat.messages import MESSAGE_KEYS
from lit_dlm.data.chat.padding import without_padding
from lit_dlm.data.chat.values import as_text, field_name, is_blank, preview
from lit_dlm.errors import UserError, require

Shape = tuple[str, ...]


class Recognised(NamedTuple):
    shape: str
    content: Content
    unread: list[str]  # the row's other fields
    choices: tuple[str, ...] = ()  # of a multiple-choice question
    is_wanted: bool = True  # not if the row marks its answer as a bad one


_TEXT = ("text",)
_PREDICTION = ("prompt_token_ids", "token_ids", "text")
_TRAJECTORIES = (("history",), ("trajectory",))
_CHATS = (("messages",), ("conversations",), ("conversation",), *_TRAJECTORIES)
_USUAL = (
    _PREDICTION,
    ("messages",),
    ("prompt", "completion"),
    ("question", "answer"),
    ("prompt", "answer"),
    ("prompt", "response"),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("query", "choices", "gold"),
)
_RARER = (
    ("instruction", "response"),
    ("question", "response"),
    ("question", "choices", "answerkey"),
    ("question", "choices", "gold"),
)
_NO_ANSWER = (("turns",), ("prompt",), ("question",), ("instruction",))
# The first match wins. Of a row with both `prompt` and `text`, each use takes the field that can serve it.
# Beside a chat's fields, as in Alpaca, `text` is that chat written out, answer and all.
# A program is no reference for `test`, which compares text.
_FOR_TRAINING = (*_USUAL, _TEXT, *_RARER, ("prompt", "canonical_solution"), *_NO_ANSWER, *_TRAJECTORIES)
_FOR_PROMPTS = (*_USUAL, *_RARER, *_NO_ANSWER, _TEXT, *_TRAJECTORIES)

KNOWN_FIELDS = frozenset(chain(*_FOR_TRAINING))
_MOST_UNREAD = 12


def check_mapping(mapping: object) -> None:
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping.values()):
        raise UserError(f"data.fields must be like {{prompt: problem, answer: solution}}, not {preview(mapping)}")
    named = {ours for ours, theirs in mapping.items() if theirs}
    require(
        any(named <= {*shape, *_optional_for(shape)} for shape in _FOR_TRAINING),
        f"data.fields has the keys {', '.join(map(str, mapping))}; they must be of one of {_listed(_FOR_TRAINING)}, "
        f"and for chat perhaps {', '.join(EXTRAS)} or label. The values are your file's names",
    )


def is_failed_prediction(record: dict[str, Any]) -> bool:
    """Whether `predict` wrote this line for a prompt that it could not answer."""
    return bool(record.get("error")) and "prompt_token_ids" in record and not record.get("token_ids")


def recognise(record: dict[str, Any], mapping: Mapping[str, str] | None, *, as_prompts: bool) -> Recognised:
    """`mapping` has the row's names for ours, and "" for a field to pass over."""
    passed_over = {field_name(name) for name, theirs in (mapping or {}).items() if not theirs}
    mapping = {ours: theirs for ours, theirs in (mapping or {}).items() if theirs}
    record = {
        name: None if isinstance(value, float) and math.isnan(value) else value  # pandas' missing value
        for name, value in without_padding(record).items()
        if field_name(name) not in passed_over
    }
    fields = {field_name(name): value for name, value in record.items() if value is not None}
    has_twins = len(fields) < len(record)
    fields |= {ours: named_field(record, theirs, optional=ours in EXTRAS) for ours, theirs in mapping.items()}
    fields = {name: value for name, value in fields.items() if value is not None}
    if mapping.keys() == {"text"}:
        fields.setdefault("text", "")  # Counted as empty, as with `text_field`.
    shape = _shape(record, fields, mapping, as_prompts)
    # A field that the mapping has put to another use is not read for its own name too.
    spent = set(map(field_name, mapping.values())) - {*mapping, *shape}
    fields = {name: value for name, value in fields.items() if name not in spent}
    content, choices, wanted, read = _read(shape, fields, mapping, as_prompts)
    for name in read - mapping.keys() if has_twins else ():
        named_field(record, name, optional=True, exact_wins=False)
    read = {field_name(mapping.get(name, name)) for name in (*read, "answer_pattern")}
    unread = [name for name, value in record.items() if value is not None and field_name(name) not in read]
    if isinstance(content, Conversation):
        unread += [
            f"{key} (of a message)" for message in content.messages for key in message if key not in MESSAGE_KEYS
        ]
    name = "/".join(shape) + " (the first only)" * (shape == ("turns",) or bool(getattr(content, "follow_ups", ())))
    return Recognised(name, content, unread, choices, wanted)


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
    return (*(("system", "tools") if shape in _CHATS else EXTRAS), "label")


def _read(
    shape: Shape, fields: dict[str, Any], mapping: Mapping[str, str], as_prompts: bool
) -> tuple[Content, tuple[str, ...], bool, set[str]]:
    """The row's content, its choices, whether it is wanted, and the names of the fields that went into these."""
    if shape == _TEXT:
        return Text(as_text(fields["text"], "text")), (), True, {*shape}
    wanted, read = is_wanted(fields, mapping, as_prompts=as_prompts)
    if shape == _PREDICTION:
        return prediction_of(fields), (), wanted, {*shape, *read}
    refuse_unreadable(fields)
    optional = [name for name in _optional_for(shape) if name not in (*shape, *MARKS)]
    names = [other for name in optional for other in (name, *OTHER_NAMES.get(name, ())) if other in fields]
    extras = {name: fields[name] for name in names if not is_blank(fields[name]) or name == "tools"}
    if shape in _CHATS:
        chat = chat_of(fields[shape[0]], extras)
        if "chosen" in fields and chat.messages[-1]["role"] != "assistant" and not as_prompts:
            raise refusal("chosen", "the answer is under `chosen`; make it the conversation's last message")
        return chat, (), wanted, {*shape, *read, *names}
    answer = fields[shape[-1]] if len(shape) > 1 else None
    if "choices" in shape:
        extras["choices"] = fields["choices"]
    elif "options" not in extras and "choices" not in extras and (columns := choice_columns(fields, answer)):
        extras["choices"], names = [fields[name] for name in columns], names + columns
    appended = {*mapping, *["input"] * (shape[0] == "instruction")}
    return *exchange_of(shape, fields[shape[0]], answer, extras, appended), wanted, {*shape, *read, *names}


def _found(record: dict[str, Any]) -> str:
    names = [preview(name) + (" (null)" if value is None else "") for name, value in record.items()]
    return ", ".join(names[:30]) or "none"


def _listed(shapes: tuple[Shape, ...]) -> str:
    return ", ".join("/".join(shape) for shape in shapes)
