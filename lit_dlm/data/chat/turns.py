"""A conversation as the turns at which an assistant answers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lit_dlm.data.chat.content import Content, Conversation, Exchange
from lit_dlm.data.chat.messages import Message
from lit_dlm.data.chat.tools import Tools
from lit_dlm.errors import UserError, require


class Turn(NamedTuple):
    """One answer of a conversation that is played back."""

    messages: list[Message]  # since the last answer
    recorded: Message | None  # what later turns see in place of the model's own answer
    tools: Tools | None

    def said(self, answer: Mapping[str, Any]) -> Message | None:
        """What later turns see, given the model's stored answer. None if that is needed, and has failed."""
        if self.recorded or answer.get("error"):
            return self.recorded
        return answer.get("message") or {"role": "assistant", "content": answer["text"]}


def turns_of(content: Content) -> list[Turn]:
    if isinstance(content, Exchange):
        content = Conversation([{"role": "user", "content": content.prompt}], content.tools, content.follow_ups)
    if not isinstance(content, Conversation):
        raise UserError("`answer` or data.replay needs conversations: rows with `messages`, `turns` or `prompt`")
    turns: list[Turn] = []
    pending: list[Message] = []
    for message in content.messages:
        # An assistant's opening, or the second of two of its messages, answers nothing.
        if message["role"] == "assistant" and pending and pending[-1]["role"] != "assistant":
            turns.append(Turn(pending, message, content.tools))
            pending = []
        else:
            pending.append(message)
    if pending and pending[-1]["role"] != "assistant":
        turns.append(Turn(pending, None, content.tools))
    turns += [Turn(messages, None, content.tools) for messages in content.follow_ups]
    require(turns, "the conversation has no turn to answer")
    return turns


def is_replay(record: Mapping[str, Any]) -> bool:
    """Whether it is a line of `answer`, or of `predict` with `data.replay`."""
    has_parts = isinstance(record.get("input"), dict) and isinstance(record.get("turns"), list)
    return has_parts and "turns_left_out" in record
