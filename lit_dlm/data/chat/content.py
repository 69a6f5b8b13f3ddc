"""What a row holds, whatever its layout."""

from collections.abc import Sequence
from dataclasses import dataclass

from lit_dlm.data.chat.messages import Message
from lit_dlm.data.chat.tools import Tools
from lit_dlm.data.rows import checked_size


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: Tools | None
    follow_ups: Sequence[list[Message]] = ()  # each is said after the model's next answer


@dataclass(frozen=True)
class Exchange:
    prompt: str
    answer: str | None
    tools: Tools | None
    follow_ups: Sequence[list[Message]] = ()


@dataclass(frozen=True)
class Prediction:
    """A line that `predict` wrote."""

    prompt_token_ids: list[int]
    token_ids: list[int]
    text: str


Content = Text | Conversation | Exchange | Prediction


def characters_of(content: Content) -> int:
    """Of all that a template may write."""
    match content:
        case Conversation(messages, tools):
            others = [
                message[key] for message in messages for key in ("reasoning_content", "tool_calls") if key in message
            ]
            return sum(len(message["content"]) for message in messages) + _size(others) + _size(tools)
        case Exchange(prompt, answer, tools):
            return len(prompt) + len(answer or "") + _size(tools)
        case _:
            return len(content.text)


def _size(value: object) -> int:
    return checked_size(value) if value else 0
