"""Conversations as other programs store them. Each adapter turns one turn of its layout into plain messages."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from lit_dlm.data.chat.messages import Message, standard_messages
from lit_dlm.data.chat.tools import Tools, function_of, standard_call
from lit_dlm.data.chat.values import as_weight, field_name, parsed, preview
from lit_dlm.errors import UserError, require

SPEAKERS = {
    "system": ("system",),
    "user": ("human", "user"),
    "assistant": ("gpt", "assistant", "ai", "chatgpt", "bard", "bing", "model", "function_call"),
    "tool": ("observation", "tool", "function_response"),
}
_ROLES = {speaker: role for role, speakers in SPEAKERS.items() for speaker in speakers}
_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>", re.DOTALL)
_RESULT = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.DOTALL)
_THOUGHT = re.compile(r"(\s*<think>.*?</think>)?(.*)", re.DOTALL)


def read_conversation(turns: object) -> list[Message]:
    turns = parsed(turns)
    for adapt in _ADAPTERS if isinstance(turns, list) else ():
        turns = [one for turn in turns for one in (adapt(dict(turn)) if isinstance(turn, Mapping) else [turn])]
    return [one for message in standard_messages(turns) for one in _hermes(message)]


def with_tools_once(messages: list[Message], tools: Tools | None) -> tuple[list[Message], Tools | None]:
    """Hermes lists the tools in the system message as well, and writes its calls as text, as that message asks.

    Where the template is to list them, it has to write the calls too.
    """
    if not tools:
        return messages, tools
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""
    if "<tools>" in system and all(str(function_of(tool).get("name")) in system for tool in tools):
        return messages, []
    return [_with_calls_parsed(message) for message in messages], tools


def _sharegpt(turn: Message) -> list[Message]:
    """{"from": "human", "value": ...}, with LLaMA-Factory's speakers for calls and their results."""
    message = {field_name(key): value for key, value in turn.items()}
    if "role" in message or not {"from", "value"} <= message.keys():
        return [turn]
    speaker, value = field_name(message.pop("from")), message.pop("value")
    if speaker not in _ROLES:
        raise UserError(f"unknown speaker {preview(speaker)} under `from`; use one of {', '.join(_ROLES)}")
    said = {"content": value}
    if speaker == "function_call":
        thought, calls = _THOUGHT.findall(value)[0] if isinstance(value, str) else ("", value)
        said = {"content": thought, "tool_calls": (isinstance(calls, str) and _CALL.findall(calls)) or calls}
    return [{**message, "role": _ROLES[speaker], **said}]


def _langchain(turn: Message) -> list[Message]:
    """{"type": "human", "content": ...}"""
    if "role" not in turn and "content" in turn and field_name(turn.get("type")) in _ROLES:
        turn["role"] = _ROLES[field_name(turn.pop("type"))]
    return [turn]


def _swe_agent(turn: Message) -> list[Message]:
    """Its `history`, in which a demonstration is not the agent's own work, or Nebius's export of one."""
    if {"text", "system_prompt"} <= turn.keys() and "content" not in turn:
        text, system = turn.pop("text"), turn.pop("system_prompt")
        turn |= {"role": _ROLES.get(field_name(turn.get("role")), turn.get("role")), "content": text or system}
        turn["weight"] = turn.pop("mask", None)
    if ids := turn.pop("tool_call_ids", None):
        require(isinstance(ids, list) and len(ids) == 1, f"`tool_call_ids` must name one call, not {preview(ids)}")
        turn["tool_call_id"] = ids[0]
    if as_weight(turn.pop("is_demo", None) or 0, "is_demo"):
        turn["weight"] = 0
    return [turn]


def _llama_factory_parts(turn: Message) -> list[Message]:
    """{"type": "text", "value": ...}, or "reasoning" or "tool_call"."""

    def as_block(part: Any) -> Any:
        match part:
            case {"type": "text", "value": text}:
                return {"type": "text", "text": text}
            case {"type": "reasoning", "value": text}:
                return {"type": "thinking", "thinking": text}
            case {"type": "tool_call", "value": call}:
                return {"type": "tool_use", **standard_call(call)["function"]}
        return part

    return [turn | {"content": list(map(as_block, turn["content"]))} if isinstance(turn.get("content"), list) else turn]


def _anthropic_blocks(turn: Message) -> list[Message]:
    """Calls are blocks of the assistant's content, and their results are blocks of the user's."""
    if not isinstance(turn.get("content"), list):
        return [turn]
    parts, calls, results = [], [], []
    for block in turn["content"]:
        match block:
            case {"type": "tool_use"}:
                calls.append(block)
            case {"type": "tool_result"}:
                said = block.get("content") or ""
                if block.get("is_error"):  # No template has a place for the flag.
                    said = ["Error: ", *(said if isinstance(said, list) else [said])]
                results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": said})
            case {"type": "redacted_thinking"}:  # It is encrypted.
                pass
            case _:
                parts.append(block)
    # Some logs have the calls in both forms.
    rest = turn | {"content": parts} | ({"tool_calls": calls} if calls else {})
    return results + ([rest] if parts or calls or not results else [])


def _hermes(message: Message) -> list[Message]:
    """Its tags are in the text already, and a template would write them a second time."""
    content = message["content"]
    if message["role"] == "tool" and "</tool_response>" in content and not _RESULT.sub("", content):
        return [message | {"content": result} for result in _RESULT.findall(content)]
    if calls := message.get("tool_calls"):
        functions = [call["function"] for call in calls]
        message["content"] = _CALL.sub(lambda found: "" if parsed(found[1]) in functions else found[0], content)
    return [message]


def _with_calls_parsed(message: Message) -> Message:
    """Only calls that end an assistant's text, since templates write them there."""
    text, tag, rest = message["content"].partition("<tool_call>")
    if message["role"] != "assistant" or "tool_calls" in message or not tag or _CALL.sub("", tag + rest).strip():
        return message
    calls = [parsed(call) for call in _CALL.findall(tag + rest)]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        return message
    return message | {"content": text.rstrip(), "tool_calls": list(map(standard_call, calls))}


_ADAPTERS: tuple[Callable[[Message], list[Message]], ...] = (
    _sharegpt,
    _langchain,
    _swe_agent,
    _llama_factory_parts,
    _anthropic_blocks,
)
