"""From the rows of a source to pieces of tokens, with an account of all that was cut or left out."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from lit_dlm.data.chat.codec import Codec, Document, Turn, valid_unicode
from lit_dlm.data.chat.content import Content, Conversation, Exchange, Prediction, Text, characters_of
from lit_dlm.data.chat.messages import is_answer, says_something
from lit_dlm.data.chat.schemas import is_failed_prediction, recognise, with_unread
from lit_dlm.data.chat.turns import is_replay
from lit_dlm.data.rows import MAX_CHARACTERS_PER_TOKEN, located
from lit_dlm.data.token_cache import long_text
from lit_dlm.data.token_cache.branches import branched
from lit_dlm.data.token_cache.chunks import Chunk, Position
from lit_dlm.data.token_cache.pieces import Piece, TokenRow
from lit_dlm.data.token_cache.replays import REPLAY, replayed_documents
from lit_dlm.errors import UserError, require

Overlong = Literal["error", "truncate", "skip"]


@dataclass(frozen=True)
class Lengths:
    max_length: int
    context_length: int
    overlong: Overlong
    turns_apart: bool = False  # each turn of a replay is an example, in place of a branch

    @property
    def window(self) -> int:
        return min(self.max_length, self.context_length)


@dataclass
class Report:
    shapes: dict[str, str] = field(default_factory=dict)  # each with the first row that has it
    unread: list[str] = field(default_factory=list)  # names of fields
    rows: int = 0
    failed: int = 0  # lines in which `predict` recorded an error
    empty_rows: int = 0  # with no text, or no answer
    unwanted: int = 0  # that mark their answer as a bad one
    pieces: int = 0
    truncated: int = 0
    skipped: int = 0
    copies: int = 0  # pieces that repeat held-out ones
    too_long: int = 0
    first_too_long: str = ""
    longest: int = 0
    turns: dict[str, int] = field(default_factory=dict)  # of replays, by the keys of `TURN_COUNTS`

    @property
    def plain_text(self) -> bool:
        return "text" in self.shapes

    def add(self, later: "Report") -> None:
        for shape, where in later.shapes.items():
            self.shapes.setdefault(shape, where)
            require(
                len(self.shapes) == 1 or not self.plain_text,
                f"{where}: this row has {shape} and earlier ones {next(iter(self.shapes))}; "
                "keep plain text and chat in separate sources",
            )
        for count in ("rows", "failed", "empty_rows", "unwanted", "pieces", "truncated", "skipped", "too_long"):
            setattr(self, count, getattr(self, count) + getattr(later, count))
        self.turns = dict(Counter(self.turns) + Counter(later.turns))
        self.unread = with_unread(self.unread, later.unread)
        self.first_too_long = self.first_too_long or later.first_too_long
        self.longest = max(self.longest, later.longest)

    def check(self, name: str, lengths: Lengths, *, whole_source: bool) -> None:
        """Lengths are judged after many rows, so that the error can give a count."""
        require(self.rows, f"{name} is empty; there is nothing to learn from")
        require(self.failed < self.rows, f"{name} has nothing to learn from: every line holds an `error` of predict")
        if self.too_long:
            raise _too_long_error(self, lengths, "" if whole_source else f" in the first {self.rows:,} rows")
        require(
            self.pieces or not self.skipped,
            f"{name} has nothing to learn from within data.max_length={lengths.max_length}; raise it",
        )
        require(
            self.pieces,
            f"{name} has nothing to learn from: none of its rows has text or an assistant's answer to learn",
        )


class Tokenised(NamedTuple):
    rows: list[TokenRow]  # those that have pieces
    report: Report
    end: Position


class _Replayed(NamedTuple):
    examples: TokenRow


# A checked row: plain text, turns to learn (none if it is empty), the ids that `predict` wrote, or a replay.
_Rendered = str | list[Turn] | Document | _Replayed


def tokenise(chunk: Chunk, codec: Codec, lengths: Lengths, fields: Mapping[str, str] | None) -> Tokenised:
    report, places, rendered = Report(rows=len(chunk.rows)), [], list[_Rendered]()
    for record, where in chunk.rows:
        if is_failed_prediction(record):
            report.failed += 1
            continue
        with located(where):
            if is_replay(record):
                places.append(where)
                rendered.append(_replay(record, where, codec, lengths, fields, report))
                continue
            shape, content, unread, _, is_wanted = recognise(record, fields, as_prompts=False)
            report.unread = with_unread(report.unread, unread)
            report.shapes.setdefault(shape, where)
            if not is_wanted:
                report.unwanted += 1
            elif _is_worth_tokenising(content, lengths):
                places.append(where)
                rendered.append(_within_reach(_render(content, codec), lengths))
            else:
                report.skipped += 1
    rows = []
    for where, encoded in zip(places, _encode(rendered, codec), strict=True):
        if isinstance(encoded, np.ndarray):
            rows.append(_cut_evenly(encoded, lengths.window))
        elif isinstance(encoded, _Replayed):
            rows.append(encoded.examples)
        else:
            report.empty_rows += not encoded
            rows.append([piece for document in encoded if (piece := _fit(document, where, lengths, report))])
    report.pieces = sum(map(len, rows))
    return Tokenised([row for row in rows if row], report, chunk.end)


def prediction_ids(prediction: Prediction, codec: Codec) -> tuple[list[int], list[int]]:
    """The prompt and the answer, once it is clear that this tokenizer wrote them."""
    return codec.encode_prompt(prediction.prompt_token_ids), codec.check_spelling(prediction.token_ids, prediction.text)


def _replay(
    record: Mapping[str, Any],
    where: str,
    codec: Codec,
    lengths: Lengths,
    fields: Mapping[str, str] | None,
    report: Report,
) -> _Replayed:
    counts = Counter[str]()
    documents = (one for one in replayed_documents(record, codec, fields, counts) if any(one.supervised))
    # The last turn has the longest history.
    turns = [piece for document in documents if (piece := _fit(document, where, lengths, report))][::-1]
    report.add(Report(shapes={REPLAY: where}, turns=counts))
    return _Replayed(turns if lengths.turns_apart else branched(turns, lengths.max_length))


def _is_worth_tokenising(content: Content, lengths: Lengths) -> bool:
    characters = 0 if isinstance(content, Text) else characters_of(content)
    may_fit = characters <= MAX_CHARACTERS_PER_TOKEN * lengths.context_length
    require(
        may_fit or lengths.overlong != "error",
        f"the example has {characters:,} characters, far more than the model's context of "
        f"{lengths.context_length:,} tokens holds; shorten it, or set --data.overlong truncate or skip",
    )
    return may_fit or lengths.overlong == "truncate"


def _within_reach(rendered: _Rendered, lengths: Lengths) -> _Rendered:
    """Without the text that no example's tokens could reach, which would only fill the tokenizer's memory."""
    limit = 2 * MAX_CHARACTERS_PER_TOKEN * lengths.context_length  # twice, to leave room for the template's own
    for place, (prompt, answer) in enumerate(turns := rendered if isinstance(rendered, list) else []):
        if len(prompt) + len(answer) > limit:
            return [*turns[:place], Turn(prompt[:limit], answer[:limit])]
    return rendered


def _render(content: Content, codec: Codec) -> _Rendered:
    match content:
        case Text(text) if text.strip():
            return valid_unicode(text)
        case Exchange(prompt, answer, tools) if answer and answer.strip():
            return codec.render_exchange(prompt, answer, tools)
        case Conversation(messages, tools) if any(says_something(m) for m in messages if is_answer(m)):
            return codec.render_conversation(messages, tools)
        case Prediction() if content.token_ids:
            prompt_ids, answer_ids = prediction_ids(content, codec)
            return Document(prompt_ids + answer_ids, [False] * len(prompt_ids) + [True] * len(answer_ids))
    return []


def _encode(rows: list[_Rendered], codec: Codec) -> Iterator[np.ndarray | list[Document] | _Replayed]:
    """The ids of a plain text, with its end, or the documents of a chat."""
    short = [row for row in rows if isinstance(row, str) and len(row) <= long_text.STRETCH]
    texts = iter(codec.encode_texts(short, special_tokens=True))
    chats = iter(codec.encode_turns([row for row in rows if isinstance(row, list)]))
    for row in rows:
        if isinstance(row, str):
            ids = long_text.encode_long_text(row, codec) if len(row) > long_text.STRETCH else np.array(next(texts))
            is_ended = ids[-1:].tolist() == [codec.end_of_text_id]
            yield ids if is_ended else np.append(ids, np.int32(codec.end_of_text_id))
        elif isinstance(row, _Replayed):
            yield row
        else:
            yield next(chats) if isinstance(row, list) else [row]


def _cut_evenly(token_ids: np.ndarray, window: int) -> TokenRow:
    """Parts that can be held out on their own. Packing joins them again."""
    count = math.ceil(len(token_ids) / window)
    parts = np.split(token_ids, [len(token_ids) * part // count for part in range(1, count)])
    return [Piece.of(part, np.ones(len(part), bool), plain_text=True) for part in parts]


def _fit(document: Document, where: str, lengths: Lengths, report: Report) -> Piece | None:
    (token_ids, supervised), limit = document, lengths.max_length
    if len(token_ids) > limit and lengths.overlong != "error":
        if lengths.overlong == "skip" or not any(supervised[:limit]):
            report.skipped += 1
            return None
        token_ids, supervised = token_ids[:limit], supervised[:limit]
        report.truncated += 1
    if len(token_ids) > lengths.window:
        report.add(Report(too_long=1, first_too_long=where, longest=len(token_ids)))
    return Piece.of(token_ids, supervised)


def _too_long_error(report: Report, lengths: Lengths, scope: str) -> UserError:
    context, longest = lengths.context_length, report.longest
    limit = f"data.max_length={lengths.max_length}"
    if lengths.max_length > context:
        limit = f"the model's context of {context} tokens"
    fix = f"set --data.max_length {longest}, or --data.overlong truncate or skip"
    if longest > context:
        fix = f"set --data.overlong truncate or skip, with --data.max_length at most {context}, the context"
    return UserError(
        f"{report.first_too_long}: the first of {report.too_long:,} example(s){scope} longer than {limit} "
        f"(the longest has {longest} tokens); {fix}"
    )
