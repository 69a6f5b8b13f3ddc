"""Putting a row's fields together into one conversation, or one prompt and its answer."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lit_dlm.data.chat.choices import Choices
from lit_dlm.data.chat.content import Conversation, Exchange, Prediction
from lit_dlm.data.chat.layouts import read_conversation, with_tools_once
from lit_dlm.data.chat.marks import refusal
from lit_dlm.data.chat.messages import Message, standard_messages
from lit_dlm.data.chat.tools import Tools, standard_tools, tools_of_functions
from lit_dlm.data.chat.values import as_text, as_texts, parsed, preview
from lit_dlm.errors import UserError, require

#: Fields that a row may have beside its prompt, and that the model has to see.
EXTRAS = ("system", "history", "input", "context", "choices", "tools")
OTHER_NAMES = {
    "system": ("system_prompt",),
    "context": ("passage",),
    "choices": ("options",),
    "tools": ("functions", "function"),
}
_JSON_TURNS = re.compile(r'\s*(\[\s*){1,2}\{\s*"(role|content|from)"\s*:')
_PYTHON_TURNS = re.compile(r"\s*(\[\s*){1,2}\{\s*'(role|content|from)'\s*:")


def prediction_of(fields: Mapping[str, Any]) -> Prediction:
    prompt, answer = parsed(fields["prompt_token_ids"]), parsed(fields["token_ids"])
    require(isinstance(prompt, list) and isinstance(answer, list), "token ids must be lists of integers")
    return Prediction(prompt, answer, as_text(fields["text"], "text"))


def chat_of(turns: object, extras: Mapping[str, Any]) -> Conversation:
    return _conversation(_opening(extras), read_conversation(turns), _tools(extras))


def exchange_of(
    names: tuple[str, ...], prompt: Any, answer: Any, extras: Mapping[str, Any], appended: Collection[str]
) -> tuple[Conversation | Exchange, tuple[str, ...]]:
    """With the texts of its choices. `names` are the row's for the prompt, first, and the answer, last.

    An extra that the prompt quotes is not repeated, unless it is among the `appended`.
    """
    opening, tools = _opening(extras), _tools(extras)
    asked, *follow_ups = _prompts(prompt, names[0])
    question = _with_details(asked[-1]["content"], extras, appended)
    reply, choices = _turns_in(answer, names[-1]), list[str]()
    if name := next((name for name in ("choices", "options") if name in extras), None):
        with _about(name):
            listed = Choices.of(extras[name])
        letter = None if reply or answer in (None, "") else listed.letter_of(answer, names[-1])
        question = listed.ask(question, letter_only=letter is not None or answer in (None, ""))
        answer, choices = letter or answer, listed.texts if letter else []
    text = None if reply or answer is None else as_text(answer, names[-1])
    is_plain = names[0] == "turns" or not _turns_in(prompt, names[0])
    if is_plain and not opening and not reply:
        return Exchange(question, text, tools, follow_ups), tuple(choices)
    require(question.strip() or not is_plain, "the prompt is empty; give it some text")
    require(text is None or text.strip() or "history" not in extras, "the answer after `history` is empty")
    # As in TRL, only the completion is learnt.
    asked = [message | {"weight": 0} for message in (*asked[:-1], asked[-1] | {"content": question})]
    said = read_conversation(reply) if reply else [] if text is None else [{"role": "assistant", "content": text}]
    require(not said or asked[-1]["role"] != "assistant", f"`{names[0]}` ends within an answer; move that part out")
    chat = _conversation(opening, standard_messages(asked + said), tools)
    return Conversation(chat.messages, chat.tools, follow_ups), tuple(choices)


def _conversation(opening: list[Message], messages: list[Message], tools: Tools | None) -> Conversation:
    # Some exports have the system message in both places.
    if (
        opening
        and opening[0]["role"] == messages[0]["role"] == "system"
        and opening[0]["content"] == messages[0]["content"]
    ):
        messages = messages[1:]
    return Conversation(*with_tools_once(opening + messages, tools))


def _prompts(value: Any, name: str) -> list[list[Message]]:
    """What is said before each of the model's answers."""
    if name == "turns" or not (turns := _turns_in(value, name)):
        texts = as_texts(value, name) if name == "turns" else [as_text(value, name)]
        return [[{"role": "user", "content": text}] for text in texts]
    return list(map(read_conversation, turns if isinstance(turns[0], list) else [turns]))  # BFCL has a list for each


def _turns_in(value: Any, name: str) -> list[Any]:
    """The messages in a field that usually holds text, or none."""
    if isinstance(value, str):
        require(not _PYTHON_TURNS.match(value), f"`{name}` holds messages as Python prints them; write them as JSON")
        if not _JSON_TURNS.match(value):
            return []
        require(
            isinstance(value := parsed(value), list), f"`{name}` begins as a list of messages, and is no valid JSON"
        )
    return value if isinstance(value, list) and value and isinstance(value[0], dict | list) else []


def _with_details(prompt: str, extras: Mapping[str, Any], appended: Collection[str]) -> str:
    for name in (name for name in ("input", "context", "passage") if name in extras):
        with _about(name):
            value = extras[name]
            detail = "\n\n".join(as_texts(value, name)) if isinstance(value, list) else as_text(value, name)
        if name in appended or not re.search(rf"(?<!\w){re.escape(detail.strip())}(?!\w)", prompt):
            prompt = f"{prompt}\n\n{detail}" if prompt.strip() else detail
    return prompt


def _opening(extras: Mapping[str, Any]) -> list[Message]:
    """The messages before the prompt. `history` is a list of [prompt, answer], or of messages."""
    messages = []
    if name := next((name for name in ("system", "system_prompt") if name in extras), None):
        with _about(name):
            messages = standard_messages([{"role": "system", "content": extras[name]}])
    with _about("history"):
        history = parsed(extras.get("history")) or []
        if isinstance(history, list) and history and isinstance(history[0], dict):
            return messages + read_conversation(history)
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise UserError(f"`history` must be a list of [prompt, answer], not {preview(history)}")
        for asked, said in (as_texts(pair, "history") for pair in history):
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]
    return messages


def _tools(extras: Mapping[str, Any]) -> Tools | None:
    tools = standard_tools(extras.get("tools"))
    for name in ("functions", "function") if not tools else ():
        if isinstance(parsed(extras.get(name)), list | dict):  # As text it would be a program's.
            with _about(name):
                return tools_of_functions(extras[name])
    return tools


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise refusal(name, error) from None
