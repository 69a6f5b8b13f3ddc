"""Making a chat template keep everything in a conversation.

Templates drop what they were not written for, and say nothing. So each is shown small conversations with
marker words, and whatever does not come out is written into the messages' content instead.
"""

import json
import logging
import re
from collections.abc import Callable, Sequence
from itertools import count

from lit_dlm.data.chat.messages import Message
from lit_dlm.data.chat.tools import Tools
from lit_dlm.errors import UserError, require

log = logging.getLogger(__name__)

MARK = "Zq7mark"
QUESTION: Message = {"role": "user", "content": "Hello"}
_REPLY: Message = {"role": "assistant", "content": "Hi"}
_RESULT: Message = {"role": "tool", "tool_call_id": "call00000", "name": "f", "content": MARK}
_FUNCTION = {"name": MARK, "description": "-", "parameters": {"type": "object", "properties": {}}}
_WAS_RESULT = "was_result"
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")  # as Mistral's templates insist


class Fallbacks:
    """For the template that `render` applies."""

    def __init__(self, render: Callable[[list[Message], Tools | None], str]) -> None:
        self._render = render
        self._kept: dict[str, bool] = {}  # for each probe
        self._announced: set[str] = set()

    @property
    def cuts_thoughts(self) -> bool:
        """Whether even the last reply loses what stands before its </think>."""
        return not self._keeps([QUESTION, {**_REPLY, "content": f"<think>{MARK}</think>Hi"}])

    def adapt(self, messages: Sequence[Message], tools: Tools | None) -> tuple[list[Message], Tools | None]:
        if tools and not self._keeps([QUESTION], [{"type": "function", "function": _FUNCTION}]):
            self._announce("tools", "writing <tools>...</tools> in the system message instead")
            listing = "\n".join(["<tools>", *map(_to_json, tools), "</tools>"])
            if messages[0]["role"] == "system":
                listing, messages = _join(messages[0]["content"], listing), messages[1:]
            messages, tools = [{"role": "system", "content": listing}, *messages], None
        for role in {message["role"] for message in messages[1:]} & {"system", "developer"}:
            require(
                self._keeps([QUESTION, _REPLY, {"role": role, "content": MARK}, QUESTION]),
                f"the chat template has no place for a {role} message after the first message; make it a user message",
            )
        adapted: list[Message] = []
        for message in self._with_ids(messages):
            adapted.append(
                self._adapt_result(message, adapted) if message["role"] == "tool" else self._adapt_one(message)
            )
        return self._alternating(adapted), tools or None

    def _with_ids(self, messages: Sequence[Message]) -> Sequence[Message]:
        """If the template takes only short ids for calls and their results, others are numbered anew."""
        ids = [call.get("id") for message in messages for call in message.get("tool_calls", ())]
        ids += [message.get("tool_call_id") for message in messages if message["role"] == "tool"]
        if (
            all(_SHORT_ID.fullmatch(str(one)) for one in ids)
            or self._keeps(_exchange("_"))
            or not self._keeps(_exchange())
        ):
            return messages
        numbered, unanswered, numbers = [], list[tuple[object, str]](), count()
        for message in map(dict, messages):
            if calls := message.get("tool_calls"):
                unanswered = [(call.get("id"), f"call{next(numbers):05}") for call in calls]
                message["tool_calls"] = [call | {"id": new} for call, (_, new) in zip(calls, unanswered, strict=True)]
            elif message["role"] == "tool":
                place = next((i for i, (old, _) in enumerate(unanswered) if old == message.get("tool_call_id")), 0)
                message["tool_call_id"] = unanswered.pop(place)[1] if unanswered else f"call{next(numbers):05}"
            numbered.append(message)
        return numbered

    def _adapt_one(self, message: Message) -> Message:
        message, role = dict(message), message["role"]
        thought = message.pop("reasoning_content", None)
        if thought and self._place_for_thought() is None:
            self._announce("reasoning_content", "writing <think>...</think> instead")
            message["content"], thought = _join(f"<think>{thought}</think>", message["content"]), None
        if calls := message.get("tool_calls"):
            text, several = MARK if message["content"] else "", len(calls) > 1
            if not self._keeps([QUESTION, _calling_message(text, name=MARK, count=2 if several else 1)]):
                what = ("parallel " if several else "") + "tool calls" + (" beside text" if text else "")
                self._announce(what, "writing <tool_call>{json}</tool_call> instead")
                written = (f"<tool_call>{_to_json(call['function'])}</tool_call>" for call in message.pop("tool_calls"))
                message["content"] = _join(message["content"], *written)
        if "name" in message and not self._keeps([{**QUESTION, "name": MARK}]):
            self._announce("a speaker's `name`", "if it matters, put it in the content")
        if role in ("system", "developer") and not self._keeps([{"role": role, "content": MARK}, QUESTION]):
            raise UserError(f"the chat template has no place for a {role} message; make it a user message")
        return _with_thought(message, thought, self._place_for_thought()) if thought else message

    def _place_for_thought(self) -> str | None:
        for place in ("reasoning_content", "thinking", "reasoning", "content"):
            probe = [QUESTION, _with_thought(_REPLY, MARK, place)]
            # A template that expects a string would print the list of parts.
            if self._keeps(probe) and not (
                place == "content" and re.search("""["']thinking["']""", self._render(probe, None))
            ):
                return place
        return None

    def _adapt_result(self, result: Message, earlier: list[Message]) -> Message:
        caller = next((message for message in reversed(earlier) if message["role"] != "tool"), {})
        # Some templates take a result only after a call that they have written themselves.
        if self._keeps(_exchange()) and (
            "tool_calls" in caller or self._keeps([QUESTION, _REPLY, _RESULT, _REPLY, QUESTION])
        ):
            return result
        self._announce("tool results", "writing <tool_response>...</tool_response> from the user instead")
        return {"role": "user", "content": f"<tool_response>{result['content']}</tool_response>", _WAS_RESULT: True}

    def _alternating(self, messages: list[Message]) -> list[Message]:
        """If roles must alternate, a result that has become the user's joins its neighbours."""
        joined: list[Message] = []
        for last, message in zip([{}, *messages], messages, strict=False):
            is_second = last.get("role") == message["role"] == "user" and _WAS_RESULT in last | message
            if is_second and not self._keeps([QUESTION, {**QUESTION, "content": MARK}]):
                joined[-1] = joined[-1] | {"content": _join(joined[-1]["content"], message["content"])}
            else:
                joined.append(message)
        return joined

    def _keeps(self, probe: list[Message], tools: Tools | None = None) -> bool:
        """Whether every marker in the probe reaches the text. The template is asked only once."""
        if (shown := repr([probe, tools])) not in self._kept:
            try:
                self._kept[shown] = self._render(probe, tools).count(MARK) >= shown.count(MARK)
            except UserError:
                self._kept[shown] = False
        return self._kept[shown]

    def _announce(self, what: str, remedy: str) -> None:
        if remedy not in self._announced:
            self._announced.add(remedy)
            log.warning(f"The chat template does not render {what}; {remedy}.")


def _with_thought(message: Message, thought: str, place: str | None) -> Message:
    parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}]
    return message | {str(place): parts if place == "content" else thought}


def _exchange(id_suffix: str = "") -> list[Message]:
    """A call and its result."""
    result = _RESULT | {"tool_call_id": _RESULT["tool_call_id"] + id_suffix}
    calling = _calling_message("", name="f", count=1)
    calling["tool_calls"][0]["id"] = result["tool_call_id"]
    return [QUESTION, calling, result]


def _calling_message(content: str, *, name: str, count: int) -> Message:
    function = {"name": name, "arguments": {"x": name}}
    calls = [{"id": f"call0000{i}", "type": "function", "function": function} for i in range(count)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _join(*parts: str) -> str:
    return "\n".join(part for part in parts if part)
