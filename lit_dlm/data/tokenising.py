"""From the rows of a source to pieces of tokens, with an account of all that was cut or left out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from tqdm import tqdm

from lit_dlm.data.codec import Codec, Document, Turn, valid_unicode
from lit_dlm.data.messages import says_something
from lit_dlm.data.shapes import Content, Conversation, Exchange, Prediction, Text, located, recognise
from lit_dlm.data.sources import Source
from lit_dlm.errors import UserError, require

Overlong = Literal["error", "truncate", "skip"]

# Enough for the tokenizer's threads to share, and little enough to keep memory flat.
_CHARACTERS_PER_CALL = 1 << 18


class Piece(NamedTuple):
    """A chat document, or a stretch of plain text no longer than a window."""

    token_ids: list[int]
    supervised: list[bool]
    row: int


@dataclass(frozen=True)
class Lengths:
    max_length: int
    context_length: int
    overlong: Overlong

    @property
    def window(self) -> int:
        return min(self.max_length, self.context_length)


@dataclass
class Report:
    shapes: list[str] = field(default_factory=list)
    plain_text: bool = False
    empty_rows: int = 0  # with no text, or no answer
    truncated: int = 0
    skipped: int = 0


class _Pending(NamedTuple):
    """A row that has been checked and rendered. At most one of the last three fields is filled."""

    where: str
    text: str = ""
    turns: tuple[Turn, ...] = ()
    documents: tuple[Document, ...] = ()


def tokenise(source: Source, codec: Codec, lengths: Lengths, report: Report) -> Iterator[Piece]:
    """Fills in `report` as it goes. Lengths are judged at the end, so that the error can give a count."""
    too_long: list[tuple[str, int]] = []
    rows = kept = 0
    for where, documents in _encode(_render(source, codec, report), codec):
        report.empty_rows += not documents
        for document in documents:
            parts = _cut_evenly(document, lengths.window) if report.plain_text else _fit(document, lengths, report)
            for part in parts:
                if len(part.token_ids) > lengths.window:
                    too_long.append((where, len(part.token_ids)))
                kept += 1
                yield Piece(*part, rows)
        rows += 1
    require(rows, f"{source.name} is empty; there is nothing to learn from")
    if too_long:
        raise _too_long_error(too_long, lengths)
    require(
        kept or not report.skipped,
        f"{source.name} has nothing to learn from within data.max_length={lengths.max_length}; raise it",
    )
    require(kept, f"{source.name} has nothing to learn from: none of its rows has text or an assistant's answer")


def prediction_ids(prediction: Prediction, codec: Codec) -> tuple[list[int], list[int]]:
    """The prompt and the answer, once it is clear that this tokenizer wrote them."""
    prompt, answer = (
        codec.encode_prompt(prediction.prompt_token_ids),
        codec.check_token_ids(prediction.token_ids),
    )
    # Not equality: a stop string cuts the text inside a token.
    require(
        prediction.text.strip() in codec.decode(answer),
        "`token_ids` do not spell `text` with this tokenizer; run predict again with a model that shares it",
    )
    return prompt, answer


def _render(source: Source, codec: Codec, report: Report) -> Iterator[_Pending]:
    # disable=None hides the bar when the output is no terminal.
    for row in tqdm(source.rows(as_prompts=False), "Tokenising", unit=" rows", leave=False, disable=None):
        with located(row):
            shape, content = recognise(row.record, as_prompts=False)
            if shape not in report.shapes:
                report.shapes.append(shape)
                report.plain_text |= isinstance(content, Text)
                require(
                    len(report.shapes) == 1 or not report.plain_text,
                    f"this row has {shape} and earlier ones {report.shapes[0]}; "
                    "keep plain text and chat in separate sources",
                )
            pending = _render_content(content, row.where, codec)
        yield pending


def _render_content(content: Content, where: str, codec: Codec) -> _Pending:
    match content:
        case Text(text) if text.strip():
            return _Pending(where, text=valid_unicode(text))
        case Exchange(prompt, answer, tools) if answer and answer.strip():
            return _Pending(where, turns=tuple(codec.render_exchange(prompt, answer, tools)))
        case Conversation(messages, tools) if any(says_something(m) for m in messages if m["role"] == "assistant"):
            return _Pending(where, turns=tuple(codec.render_conversation(messages, tools)))
        case Prediction() if content.token_ids:
            prompt_ids, answer_ids = prediction_ids(content, codec)
            supervised = [False] * len(prompt_ids) + [True] * len(answer_ids)
            return _Pending(where, documents=(Document(prompt_ids + answer_ids, supervised),))
    return _Pending(where)


def _encode(rows: Iterator[_Pending], codec: Codec) -> Iterator[tuple[str, list[Document]]]:
    for chunk in _chunks(rows):
        texts = iter(codec.encode_texts([row.text for row in chunk if row.text], special_tokens=True))
        for row, documents in zip(chunk, codec.encode_turns([row.turns for row in chunk]), strict=True):
            if row.text:
                token_ids = next(texts)
                if token_ids[-1:] != [codec.eos_token_id]:
                    token_ids.append(codec.eos_token_id)
                documents = [Document(token_ids, [True] * len(token_ids))]
            yield row.where, documents or list(row.documents)


def _chunks(rows: Iterator[_Pending]) -> Iterator[list[_Pending]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += 1 + len(row.text) + sum(len(turn.prompt) + len(turn.answer) for turn in row.turns)
        size += sum(len(document.token_ids) for document in row.documents)
        if size >= _CHARACTERS_PER_CALL:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _cut_evenly(document: Document, window: int) -> list[Document]:
    """Parts that can be held out on their own. Packing joins them again."""
    length = len(document.token_ids)
    count = math.ceil(length / window)
    edges = [length * part // count for part in range(count + 1)]
    return [Document(document.token_ids[a:b], document.supervised[a:b]) for a, b in pairwise(edges)]


def _fit(document: Document, lengths: Lengths, report: Report) -> list[Document]:
    limit = lengths.max_length
    if len(document.token_ids) <= limit or lengths.overlong == "error":
        return [document]
    if lengths.overlong == "truncate" and any(document.supervised[:limit]):
        report.truncated += 1
        return [Document(document.token_ids[:limit], document.supervised[:limit])]
    report.skipped += 1
    return []


def _too_long_error(too_long: list[tuple[str, int]], lengths: Lengths) -> UserError:
    context, longest = lengths.context_length, max(length for _, length in too_long)
    limit = f"data.max_length={lengths.max_length}"
    if lengths.max_length > context:
        limit = f"the model's context of {context} tokens"
    fix = f"set --data.max_length {longest}, or --data.overlong truncate or skip"
    if longest > context:
        fix = f"set --data.overlong truncate or skip, with --data.max_length at most {context}, the context"
    return UserError(
        f"{too_long[0][0]}: the first of {len(too_long):,} example(s) longer than {limit} "
        f"(the longest has {longest} tokens); {fix}"
    )
