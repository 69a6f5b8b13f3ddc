"""A tokenizer's chat template, made to keep everything in a conversation.

Templates drop what they were not written for, and say nothing. So each is shown small conversations with
marker words, and whatever does not come out is written into the messages' content instead.
"""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lit_dlm.data.chat.messages import Message, Tools, preview
from lit_dlm.errors import UserError, require

log = logging.getLogger(__name__)

_MARK = "Zq7mark"
_QUESTION: Message = {"role": "user", "content": "Hello"}
_REPLY: Message = {"role": "assistant", "content": "Hi"}
_RESULT: Message = {"role": "tool", "tool_call_id": "call00000", "name": "f", "content": _MARK}
_FUNCTION = {"name": _MARK, "description": "-", "parameters": {"type": "object", "properties": {}}}
_THINK_TAG = re.compile("</?think>")


class ChatTemplate:
    """Renders messages that have been through `standard_messages`."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._kwargs = kwargs
        self._kept: dict[str, bool] = {}  # for each probe
        self._announced: set[str] = set()
        self.end_of_turn_id, self._trailer = self._find_end_of_turn()

    def prompt(self, messages: Sequence[Message], tools: Tools | None) -> str:
        """The text from which the assistant's next turn is decoded."""
        return self._render(*self._adapt(messages, tools), generation_prompt=True)

    def turn(self, history: Sequence[Message], reply: Message, tools: Tools | None) -> tuple[str, str]:
        """The prompt for `reply`, and the text that follows it, through the end-of-turn token."""
        messages, tools = self._adapt([*history, reply], tools)
        prompt = self._render(messages[:-1], tools, generation_prompt=True)
        start, whole = prompt, self._render(messages, tools)
        if not whole.startswith(start):
            # Mistral's templates move the system message once a reply follows. The reply reads the same.
            start = self._render([_QUESTION], tools, generation_prompt=True)
            whole = self._render([_QUESTION, messages[-1]], tools)
        require(
            whole.startswith(start),
            "the chat template does not write this assistant turn as a continuation of its generation "
            "prompt; set chat_template_kwargs (such as enable_thinking) to match the data",
        )
        _require_whole(messages[-1]["content"], answer := whole[len(start) :])
        return prompt, answer.removesuffix(self._trailer)

    def _render(self, messages: Sequence[Message], tools: Tools | None = None, generation_prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=generation_prompt, tokenize=False, **self._kwargs
            )
        except Exception as error:  # A template is a program, and may raise anything.
            reason = " ".join(str(error).split())
            raise UserError(f"the chat template refuses these messages: {reason}") from error

    def _find_end_of_turn(self) -> tuple[int | None, str]:
        """The special token that closes a reply, if there is one, and the text that follows it."""
        tail = self._render([_QUESTION, {"role": "assistant", "content": _MARK}]).rpartition(_MARK)[2]
        for token_id, token in self._tokenizer.added_tokens_decoder.items():
            if token.special and tail.lstrip().startswith(token.content):
                return token_id, tail.partition(token.content)[2]
        return None, tail

    def _adapt(self, messages: Sequence[Message], tools: Tools | None) -> tuple[list[Message], Tools | None]:
        if tools and not self._keeps([_QUESTION], [{"type": "function", "function": _FUNCTION}]):
            self._announce("tools", "writing <tools>...</tools> in the system message instead")
            listing = "\n".join(["<tools>", *map(_to_json, tools), "</tools>"])
            if messages[0]["role"] == "system":
                listing, messages = _join(messages[0]["content"], listing), messages[1:]
            messages, tools = [{"role": "system", "content": listing}, *messages], None
        for role in {message["role"] for message in messages[1:]} & {"system", "developer"}:
            require(
                self._keeps([_QUESTION, _REPLY, {"role": role, "content": _MARK}, _QUESTION]),
                f"the chat template has no place for a {role} message after the first message; make it a user message",
            )
        return [self._adapt_message(message) for message in messages], tools or None

    def _adapt_message(self, message: Message) -> Message:
        message, role = dict(message), message["role"]
        if message.get("reasoning_content") and not self._keeps([_QUESTION, {**_REPLY, "reasoning_content": _MARK}]):
            self._announce("reasoning_content", "writing <think>...</think> instead")
            message["content"] = _join(f"<think>{message.pop('reasoning_content')}</think>", message["content"])
        if calls := message.get("tool_calls"):
            text, several = _MARK if message["content"] else "", len(calls) > 1
            if not self._keeps([_QUESTION, _calling_message(text, name=_MARK, count=2 if several else 1)]):
                what = ("parallel " if several else "") + "tool calls" + (" beside text" if text else "")
                self._announce(what, "writing <tool_call>{json}</tool_call> instead")
                written = (f"<tool_call>{_to_json(call['function'])}</tool_call>" for call in message.pop("tool_calls"))
                message["content"] = _join(message["content"], *written)
        # A result's name repeats its call's.
        if "name" in message and role != "tool" and not self._keeps([{**_QUESTION, "name": _MARK}]):
            self._announce("a speaker's `name`", "if it matters, put it in the content")
        if role == "tool" and not self._keeps([_QUESTION, _calling_message("", name="f", count=1), _RESULT]):
            self._announce("tool results", "writing <tool_response>...</tool_response> from the user instead")
            return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
        if role in ("system", "developer") and not self._keeps([{"role": role, "content": _MARK}, _QUESTION]):
            raise UserError(f"the chat template has no place for a {role} message; make it a user message")
        return message

    def _keeps(self, probe: list[Message], tools: Tools | None = None) -> bool:
        """Whether every marker in the probe reaches the text. The template is asked only once."""
        if (shown := repr([probe, tools])) not in self._kept:
            try:
                self._kept[shown] = self._render(probe, tools).count(_MARK) >= shown.count(_MARK)
            except UserError:
                self._kept[shown] = False
        return self._kept[shown]

    def _announce(self, what: str, remedy: str) -> None:
        if remedy not in self._announced:
            self._announced.add(remedy)
            log.warning(f"The chat template does not render {what}; {remedy}.")


def _require_whole(content: str, answer: str) -> None:
    """No probe finds a template that cuts by content, as at </think>. It may move spaces and those tags."""
    written = "".join(answer.split())
    for part in _THINK_TAG.split(content):
        if "".join(part.split()) not in written:
            raise UserError(
                f"the chat template leaves {preview(part)} out of an assistant turn; "
                "take it out of the data, or use a template that keeps it"
            )


def _calling_message(content: str, *, name: str, count: int) -> Message:
    function = {"name": name, "arguments": {"x": name}}
    # Mistral's templates insist on ids of nine characters.
    calls = [{"id": f"call0000{i}", "type": "function", "function": function} for i in range(count)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _join(*parts: str) -> str:
    return "\n".join(part for part in parts if part)
