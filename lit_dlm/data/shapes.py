"""What a row is, told by its fields."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lit_dlm.data.files import Row
from lit_dlm.data.messages import Message, Tools, as_text, preview, standard_messages, standard_tools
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

_PREDICTION = ("prompt_token_ids", "token_ids", "text")
_WITH_ANSWERS = (
    _PREDICTION,
    ("messages",),
    ("prompt", "completion"),
    ("question", "answer"),
    ("prompt", "answer"),
    ("prompt", "response"),
)
_PROMPTS_ONLY = (("turns",), ("prompt",), ("question",))
# The first match wins. Of a row with both `prompt` and `text`, each use takes the field that can serve it.
_FOR_TRAINING = (*_WITH_ANSWERS, ("text",), *_PROMPTS_ONLY)
_FOR_PROMPTS = (*_WITH_ANSWERS, *_PROMPTS_ONLY, ("text",))


def recognise(record: dict[str, Any], *, as_prompts: bool) -> tuple[str, Content]:
    """The name of a row's shape, and what it holds."""
    fields = {name.strip().lower(): value for name, value in record.items() if value is not None}
    shapes = _FOR_PROMPTS if as_prompts else _FOR_TRAINING
    shape = next((shape for shape in shapes if all(name in fields for name in shape)), None)
    if shape is None or (shape in _PROMPTS_ONLY and not as_prompts):
        found = ", ".join(preview(name) + (" (null)" if value is None else "") for name, value in record.items())
        known = ", ".join("/".join(shape) for shape in shapes if as_prompts or shape not in _PROMPTS_ONLY)
        problem = "no known fields" if shape is None else "a prompt with no answer to learn"
        raise UserError(f"{problem}: found {found or 'none'}; a row needs one of {known}")
    if len(fields) < len(record):
        names = [name.strip().lower() for name, value in record.items() if value is not None]
        for name in shape:
            require(names.count(name) == 1, f"several fields are spelt like `{name}`; keep one of them")
    return "turns (the first only)" if shape == ("turns",) else "/".join(shape), _content(shape, fields)


@contextmanager
def located(row: Row) -> Iterator[None]:
    """Put the row's file and line before any `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{row.where}: {error}") from None


def _content(shape: tuple[str, ...], fields: dict[str, Any]) -> Content:
    if shape == ("text",):
        return Text(as_text(fields["text"], "text"))
    if shape == _PREDICTION:
        prompt, answer = fields["prompt_token_ids"], fields["token_ids"]
        require(isinstance(prompt, list) and isinstance(answer, list), "token ids must be lists of integers")
        return Prediction(prompt, answer, as_text(fields["text"], "text"))
    tools = standard_tools(fields.get("tools"))
    if shape == ("messages",):
        return Conversation(standard_messages(fields["messages"]), tools)
    if shape == ("turns",):
        require(isinstance(fields["turns"], list) and fields["turns"], "`turns` must be a list of prompts")
        first, *later = (as_text(turn, "turns") for turn in fields["turns"])
        return Exchange(first, None, tools, tuple(later))
    prompt, *answer = (as_text(fields[name], name) for name in shape)
    return Exchange(prompt, answer[0] if answer else None, tools)
