"""A tokenizer's chat template, which turns messages into a prompt, or into a prompt and its answer."""

import copy
import inspect
import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import Environment, nodes

from lit_dlm.data.chat.fallbacks import MARK, QUESTION, Fallbacks
from lit_dlm.data.chat.messages import Message
from lit_dlm.data.chat.replies import MISTRAL_THINK_TAGS, THINK_TAGS, CallFormat, call_format_of
from lit_dlm.data.chat.tools import Tools
from lit_dlm.data.chat.values import preview
from lit_dlm.errors import UserError, require

_DATE_CODES = (*"aAbBcdDeFHIjmMpSTuUwWxXyYzZ", "-d", "-m")
_THINK_TAG = re.compile("</?think>")
_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")


def adopt_given_template(tokenizer: Any, kwargs: Mapping[str, Any] | None) -> None:
    """A base model has none. `chat_template` among the settings gives it one, which is then saved with it."""
    if not tokenizer.chat_template and (template := (kwargs or {}).get("chat_template")):
        tokenizer.chat_template = template


class ChatTemplate:
    """Renders messages that have been through `standard_messages`."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._kwargs, self._preamble = kwargs, ""
        source = kwargs.get("chat_template") or tokenizer.chat_template
        self._source = "".join(source.values()) if isinstance(source, Mapping) else source
        self.prints_date = "strftime_now" in str([tokenizer.chat_template, self._source])
        self.think_tags = MISTRAL_THINK_TAGS if MISTRAL_THINK_TAGS[1] in self._source else THINK_TAGS
        self.thinks = any(tag in self._source for tag in self.think_tags)
        self._fallbacks = Fallbacks(self._render)
        self.end_of_turn_id, self._trailer = self._find_end_of_turn()

    def on(self, day: date) -> "ChatTemplate":
        dated = copy.copy(self)
        if self.prints_date:  # transformers passes no function to a template, so it gets one in Jinja.
            filters = "".join(f"|replace('%{code}', {day.strftime(f'%{code}')!r})" for code in _DATE_CODES)
            dated._preamble = "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
        return dated

    def with_variables(self, variables: Mapping[str, Any]) -> "ChatTemplate":
        """Only such as the template reads. transformers would take others for its own settings, or for a template."""
        own = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, *self._tokenizer.special_tokens_map}
        own |= {"messages", "conversations", "strftime_now", "raise_exception"}
        read = _variables_of(self._source) if variables else set()
        for name in variables:
            require(name in read - own, f"chat_template_kwargs: the chat template has no variable {preview(name)}.")
        changed = copy.copy(self)
        changed._kwargs = {**self._kwargs, **variables}
        return changed

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The one that it writes, and so teaches."""
        tool = {"type": "function", "function": {"name": MARK, "description": "-", "parameters": {"properties": {}}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [{"id": "call00000", "type": "function"}]}
        calling["tool_calls"][0]["function"] = {"name": MARK, "arguments": {"x": 1}}  # type: ignore[index]
        try:
            written = self._render(*self._fallbacks.adapt([QUESTION, calling], [tool]))
        except UserError:
            return None
        return call_format_of(written.rpartition(QUESTION["content"])[2], MARK)

    def prompt(self, messages: Sequence[Message], tools: Tools | None, *, continuing: bool = False) -> str:
        """The text from which the assistant's next turn is decoded, or the rest of its last."""
        if continuing:
            last = messages[-1]
            is_open = last["role"] == "assistant" and last["content"].strip() and "tool_calls" not in last
            require(is_open, "continue_final_message needs a last message of the assistant, with text and no calls.")
            return self._render(*self._fallbacks.adapt(messages, tools), continue_final_message=True)
        return self._render(*self._fallbacks.adapt(messages, tools), generation_prompt=True)

    def turn(self, history: Sequence[Message], reply: Message, tools: Tools | None) -> tuple[str, str]:
        """The prompt for `reply`, and the text that follows it, through the end-of-turn token."""
        messages, listed = self._fallbacks.adapt([*history, reply], tools)
        prompt = self._render(messages[:-1], listed, generation_prompt=True)
        answer = self._continuation(prompt, messages, listed)
        thought, rest = _split_thought(reply)
        opened = _OPEN_THOUGHT.search(prompt)
        loses_thought = thought and self._fallbacks.cuts_thoughts
        if (answer is None and opened) or (answer is not None and loses_thought and thought not in answer):
            # DeepSeek-R1's template never writes the thought that its model has to, so that is put back.
            answer = self._continuation(prompt, *self._fallbacks.adapt([*history, rest], tools), without_opening=True)
            answer = answer and ("" if opened else "<think>\n") + f"{thought}\n</think>\n\n{answer}"
        if answer is None:
            raise UserError(
                "the chat template does not write this assistant turn as a continuation of its generation "
                "prompt; set chat_template_kwargs (such as enable_thinking) to match the data"
            )
        _require_whole(reply["content"], answer)
        return prompt, answer.removesuffix(self._trailer)

    def _continuation(
        self, prompt: str, messages: list[Message], tools: Tools | None, *, without_opening: bool = False
    ) -> str | None:
        """What the last message adds to its prompt, perhaps to that without its closing <think>."""
        # Mistral's templates move the system message once a reply follows. The reply reads the same.
        for shown in (messages, [QUESTION, messages[-1]]):
            start = prompt if shown is messages else self._render([QUESTION], tools, generation_prompt=True)
            start = _OPEN_THOUGHT.sub("", start) if without_opening else start
            if (whole := self._render(shown, tools)).startswith(start):
                return whole[len(start) :]
        return None

    def _render(
        self, messages: Sequence[Message], tools: Tools | None = None, generation_prompt: bool = False, **more: bool
    ) -> str:
        try:
            source = self._preamble + self._tokenizer.get_chat_template(self._kwargs.get("chat_template"), tools)
            options = {**self._kwargs, **more, "chat_template": source}
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=generation_prompt, tokenize=False, **options
            )
        except Exception as error:  # A template is a program, and may raise anything.
            reason = " ".join(str(error).split())
            raise UserError(f"the chat template refuses these messages: {reason}") from error

    def _find_end_of_turn(self) -> tuple[int | None, str]:
        """The special token that closes a reply, if there is one, and the text that follows it."""
        tail = self._render([QUESTION, {"role": "assistant", "content": MARK}]).rpartition(MARK)[2]
        for token_id, token in self._tokenizer.added_tokens_decoder.items():
            if token.special and tail.lstrip().startswith(token.content):
                return token_id, tail.partition(token.content)[2]
        return None, tail


@lru_cache(8)
def _variables_of(source: str) -> set[str]:
    """The names that a template reads, except its loops' own."""
    plain = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", source)  # transformers' own tag
    tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    looping = {name.name for loop in tree.find_all(nodes.For) if isinstance(name := loop.target, nodes.Name)}
    return {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"} - looping - {"loop"}


def _require_whole(content: str, answer: str) -> None:
    """No probe finds a template that cuts by content, as at </think>. It may move spaces and those tags."""
    written = "".join(answer.split())
    for part in _THINK_TAG.split(content):
        if "".join(part.split()) not in written:
            raise UserError(
                f"the chat template leaves {preview(part)} out of an assistant turn; "
                "take it out of the data, or use a template that keeps it"
            )


def _split_thought(reply: Message) -> tuple[str, Message]:
    """The reasoning, from its own key or from before a </think>, and the rest of the message."""
    before, tag, after = reply["content"].partition("</think>")
    written, content = (before.strip().removeprefix("<think>"), after.lstrip()) if tag else ("", before)
    rest = {key: value for key, value in reply.items() if key != "reasoning_content"} | {"content": content}
    return (reply.get("reasoning_content", "").strip() + "\n" + written.strip()).strip(), rest
