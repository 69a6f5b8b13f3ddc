"""Reading a model's answer as reasoning, content and tool calls, while it grows."""

import json
import re
import secrets
from collections.abc import Callable, Collection, Sequence
from string import ascii_letters, digits
from typing import Any, Literal, NamedTuple

from lit_dlm.data.chat.messages import Message
from lit_dlm.data.rows import checked_size

_NAMED = re.compile(r"\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")
_SPACE, _SEPARATOR = re.compile(r"\s*"), re.compile(r"[\s;]*")


class CallFormat(NamedTuple):
    """How a model family writes tool calls."""

    opening: str  # without one, a call is the whole answer
    body: Literal["object", "list", "named"]
    closing: str = ""
    arguments_key: str = "arguments"


HERMES = CallFormat("<tool_call>", "object", "</tool_call>")  # also Qwen's, and what a template without calls is given
LLAMA_3 = CallFormat("", "object", arguments_key="parameters")
MISTRAL = CallFormat("[TOOL_CALLS]", "list")
MISTRAL_NAMED = CallFormat("[TOOL_CALLS]", "named")
THINK_TAGS, MISTRAL_THINK_TAGS = ("<think>", "</think>"), ("[THINK]", "[/THINK]")
#: Special tokens that a reader has to see.
MARKERS = (*THINK_TAGS, *MISTRAL_THINK_TAGS, HERMES.opening, HERMES.closing, MISTRAL.opening, "[CALL_ID]", "[ARGS]")


class Part(NamedTuple):
    """A piece of an answer: some text, or one whole call."""

    key: Literal["reasoning_content", "content", "tool_calls"]
    value: Any


def call_format_of(example: str, name: str) -> CallFormat | None:
    """The one in which this text calls the function of that name."""
    for candidate in (HERMES, MISTRAL, MISTRAL_NAMED, LLAMA_3):
        start = max(0, example.find(candidate.opening or "{"))
        parts = ReplyReader(THINK_TAGS, candidate, [name]).read(example[start:], True)
        if parts and parts[0].key == "tool_calls":
            return candidate
    return None


def message_of(parts: Sequence[Part]) -> Message:
    """An assistant's message, which can be appended to its conversation."""
    message: Message = {"role": "assistant", "content": ""}
    for key, value in parts:
        message[key] = [*message.get(key, []), value] if key == "tool_calls" else message.get(key, "") + value
    return message


def call_part(name: str, arguments: Any) -> Part:
    identity = "".join(secrets.choice(ascii_letters + digits) for _ in range(9))  # as Mistral's templates insist
    return Part("tool_calls", {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}})


class ReplyReader:
    """The parts are the same however the text is cut up. What does not parse is content.

    Calls are read at the end, since only then is it known that they parse. Space around a marker is dropped.
    """

    def __init__(
        self, tags: tuple[str, str], calls: CallFormat | None, names: Collection[str], *, in_thought: bool = False
    ) -> None:
        self._tags, self._calls, self._names = tags, calls, names
        self._unread, self._follows_marker, self._has_content = "", in_thought, False
        self._parts: list[Part] = []
        self._state: Callable[[bool], bool] = self._thought if in_thought else self._start

    def read(self, text: str, is_last: bool) -> list[Part]:
        self._unread += text
        while self._state(is_last):  # Each state says whether it has handed over to another.
            pass
        parts, self._parts = self._parts, []
        return parts

    def _start(self, is_last: bool) -> bool:
        opening, text = self._tags[0], self._unread.lstrip()
        if text.startswith(opening):
            self._unread, self._follows_marker, self._state = text.removeprefix(opening), True, self._thought
        elif is_last or not opening.startswith(text):
            self._state = self._content
        return self._state != self._start

    def _thought(self, is_last: bool) -> bool:
        if found := self._until(self._tags[1], "reasoning_content", is_last):
            self._unread, self._follows_marker = self._unread.removeprefix(self._tags[1]), True
            self._state = self._content
        return found

    def _content(self, is_last: bool) -> bool:
        opening = self._calls.opening if self._calls else ""
        is_bare_call = self._calls and not opening and not self._has_content and self._unread.lstrip().startswith("{")
        if found := bool(is_bare_call) or self._until(opening, "content", is_last):
            self._state = self._ending
        return found

    def _until(self, marker: str, key: Any, is_last: bool) -> bool:
        """Hand out the text before a marker, or what cannot be the start of one. Returns whether it has come."""
        if self._follows_marker:
            self._unread = self._unread.lstrip()
        text = self._unread
        place = text.find(marker) if marker else -1
        begun = max((size for size in range(len(marker)) if text.endswith(marker[:size])), default=0)
        end = len(text) if is_last and place < 0 else len(text[: place if place >= 0 else len(text) - begun].rstrip())
        if end:
            self._parts.append(Part(key, text[:end]))
            self._follows_marker, self._has_content = False, key == "content"
        # Before a call the space is kept, in case that does not parse.
        self._unread = text[place if place >= 0 and key != "content" else end :]
        return place >= 0

    def _ending(self, is_last: bool) -> bool:
        assert self._calls is not None
        text, opening, done, at = self._unread, self._calls.opening, 0, 0
        while is_last and (at := text.find(opening or "{", at)) >= 0:
            if found := self._calls_at(text, at + len(opening)):
                self._parts += [Part("content", before)] if (before := text[done:at].rstrip()) else []
                self._parts += found[0]
                done = at = _skip(_SPACE if opening else _SEPARATOR, text, found[1])
            else:
                at += len(opening) or len(text)
        if is_last and (rest := text[done:]):
            self._parts.append(Part("content", rest))
        return False

    def _calls_at(self, text: str, at: int) -> tuple[list[Part], int] | None:
        """The calls that start here, and where they end."""
        assert self._calls is not None
        opening, body, closing, _ = self._calls
        named = _NAMED.match(text, at) if body == "named" else None
        try:
            value, end = json.JSONDecoder().raw_decode(text, _skip(_SPACE, text, named.end() if named else at))
            checked_size(value)
            json.dumps(value, allow_nan=False)
        except (ValueError, RecursionError):
            return None
        listed = (
            value
            if body == "list"
            else [named and {"name": named[1], "arguments": value} if body == "named" else value]
        )
        end = _skip(_SPACE, text, end)
        if not (listed and isinstance(listed, list) and closing.startswith(text[end : end + len(closing)])):
            return None
        parts = []
        for call in listed:
            # Without a marker, only a tool's name tells a call from other JSON.
            if not (
                isinstance(call, dict)
                and isinstance(call.get("name"), str)
                and (opening or call["name"] in self._names)
            ):
                return None
            arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
            if not isinstance(arguments, dict):
                return None
            parts.append(call_part(call["name"], arguments))
        return parts, end + len(closing)


class SchemaReader:
    """For a tokenizer that describes its model's answers to transformers. It reads only a whole answer."""

    def __init__(self, tokenizer: Any, prompt: str, plain: Callable[[str], str]) -> None:
        self._tokenizer, self._prompt, self._plain, self._text = tokenizer, prompt, plain, ""

    def read(self, text: str, is_last: bool) -> list[Part]:
        self._text += text
        if not is_last:
            return []
        try:
            found = self._tokenizer.parse_response(self._text, prefix=self._prompt)
            calls = [call_part(**call["function"]) for call in found.get("tool_calls", ())]
        except (ValueError, KeyError, TypeError):
            return [Part("content", self._plain(self._text))]
        thought = found.get("reasoning_content") or found.get("thinking")
        texts = Part("reasoning_content", thought), Part("content", found.get("content"))
        return [*(part for part in texts if part.value), *calls]


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at
