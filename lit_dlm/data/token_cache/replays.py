"""The turns of a replay as documents: each is the recorded history, rendered again, and the model's own answer."""

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import date
from typing import Any

from lit_dlm.data.chat.codec import Codec, Document
from lit_dlm.data.chat.messages import Message, says_something, standard_messages
from lit_dlm.data.chat.schemas import recognise
from lit_dlm.data.chat.tools import Tools
from lit_dlm.data.chat.turns import turns_of
from lit_dlm.data.chat.values import preview
from lit_dlm.data.rows import located
from lit_dlm.errors import UserError, require

REPLAY = "replays"
MOST_CLOSING_TOKENS = 32
#: What is counted of the turns, and how the log says it.
TURN_COUNTS = {
    "failed": "turn(s) left out for holding an `error` in place of an answer",
    "left_out": "turn(s) were never answered, as their lines' `turns_left_out` say",
    "empty": "turn(s) left out for an empty answer",
    "other_prompt": "turn(s) had a prompt of another length at the server; check model.chat_template_kwargs",
}


def replayed_documents(
    record: Mapping[str, Any], codec: Codec, fields: Mapping[str, str] | None, counts: Counter[str]
) -> Iterator[Document]:
    turns = turns_of(recognise(record["input"], fields, as_prompts=True).content)
    require(len(record["turns"]) <= len(turns), "`turns` has more answers than `input` has turns")
    counts["left_out"] += len(turns) - len(record["turns"])
    if day := record.get("date"):
        try:
            codec = codec.on(date.fromisoformat(day))
        except (ValueError, TypeError):
            raise UserError(f"`date` must be like 2025-01-31, not {preview(day)}") from None
    history: list[Message] = []
    for number, (turn, answer) in enumerate(zip(turns, record["turns"], strict=False), 1):
        history += turn.messages
        with located(f"turn {number}"):
            match answer:
                case {"error": str(error)} if error:
                    counts["failed"] += 1
                case {"token_ids": list(token_ids), "text": str(text), "stats": {"prompt_tokens": int(length)}}:
                    prompt = codec.encode_prompt(history, turn.tools)
                    require(
                        len(prompt) == length,
                        f"the prompt had {length:,} tokens when it was answered, and has {len(prompt):,} now; "
                        "use the same tokenizer, model.chat_template_kwargs, model.tools and data.fields",
                    )
                    yield Document(
                        prompt + codec.check_spelling(token_ids, text), [False] * length + [True] * len(token_ids)
                    )
                case {"message": dict()}:
                    yield from _from_server(history, turn.tools, answer, codec, counts)
                case _:
                    raise UserError(f"an answer needs `token_ids`, `text` and `stats`, or `message`: {preview(answer)}")
        if (said := turn.said(answer)) is None:
            return
        history.append(said)


def _from_server(
    history: list[Message], tools: Tools | None, answer: Mapping[str, Any], codec: Codec, counts: Counter[str]
) -> Iterator[Document]:
    """A server gives no ids, so the message is written as the template writes it."""
    [message] = standard_messages([answer["message"] | {"role": "assistant", "weight": 1}])
    if not says_something(message):
        counts["empty"] += 1
        return
    [rendered] = codec.render_conversation([*(earlier | {"weight": 0} for earlier in history), message], tools)
    codec.check_characters(sum(map(len, rendered)), "the turn")
    [[(token_ids, supervised)]] = codec.encode_turns([[rendered]])
    counts["other_prompt"] += answer.get("prompt_tokens") not in (None, supervised.index(True))
    end = len(token_ids)
    if answer.get("finish_reason") == "length" and sum(supervised) > 1:
        # An answer that was cut off did not end its turn, nor perhaps its reasoning: the template wrote those ends.
        said = "" if message.get("tool_calls") else (message["content"] or message.get("reasoning_content") or "")
        first = supervised.index(True)
        ends = range(end - 1, max(first, end - MOST_CLOSING_TOKENS), -1)
        end = next((n for n in ends if codec.decode(token_ids[first:n]).endswith(said.strip()[-20:])), end - 1)
    yield Document(token_ids[:end], supervised[:end])
