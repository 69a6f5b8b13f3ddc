"""Prompts to generate from, each with the answer that is expected, if any."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

from lit_dlm.data.batching.batch import Documents
from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.chat.content import Content, Conversation, Exchange, Prediction, Text, characters_of
from lit_dlm.data.chat.messages import is_answer
from lit_dlm.data.chat.schemas import describe_unread, is_failed_prediction, named_field, recognise, with_unread
from lit_dlm.data.chat.turns import Turn, is_replay, turns_of
from lit_dlm.data.chat.values import as_text
from lit_dlm.data.readers.sources import Source
from lit_dlm.data.rows import MAX_CHARACTERS_PER_TOKEN, BadRow, located
from lit_dlm.data.token_cache.tokenising import prediction_ids
from lit_dlm.errors import UserError, require

log = logging.getLogger(__name__)

PLAIN_TEXT_PROMPT_LENGTH = 8


@dataclass(frozen=True)
class Question:
    index: int  # the row's number in its source, from 0
    record: dict[str, Any]  # the row as it was read; can be written as JSON
    token_ids: list[int]  # the encoded prompt
    reference: str | None
    pattern: re.Pattern[str] | None = None  # if given, the whole answer must match it
    turns: Sequence[Turn] = ()  # for a replay
    error: str | None = None  # why the row cannot be answered, with its file and line
    choices: tuple[str, ...] = ()  # the texts that the prompt lists as A, B, ...; the reference is then a letter


def read_questions(
    source: Source,
    codec: Codec,
    context_length: int,
    limit: int | None,
    *,
    fields: Mapping[str, str] | None = None,
    replay: bool = False,
    keep_errors: bool = False,
) -> list[Question]:
    """With `keep_errors`, a bad row becomes a question with an `error`, unless no row is good."""
    questions, shapes = [], []
    unread: list[str] = []
    rows = source.read(as_prompts=True) if keep_errors else source.rows(as_prompts=True)
    for index, row in enumerate(islice(rows, limit)):
        if isinstance(row, BadRow):
            questions.append(Question(index, {"unparsed": row.start}, [], None, error=row.error))
            continue
        asked = row.record["input"] if is_replay(row.record) else row.record
        # Parquet can hold dates and bytes, which JSON cannot.
        record = json.loads(json.dumps(asked, default=str))
        try:
            with located(row.where):
                if is_failed_prediction(row.record):
                    raise UserError("this line holds an `error` of predict, and no prompt; mend or remove it")
                shape, content, others, choices, is_wanted = recognise(asked, fields, as_prompts=True)
                turns = turns_of(content) if replay else []
                if replay:
                    shape, content = "conversations", Conversation(turns[0].messages, turns[0].tools)
                token_ids, reference = _prompt_and_reference(content, codec, context_length)
                reference = reference if is_wanted else None
                require(
                    replay or len(token_ids) < context_length,
                    f"the prompt has {len(token_ids):,} tokens, which leaves no room for an answer in the "
                    f"model's context of {context_length:,}; shorten it",
                )
                pattern = _pattern(named_field(record, "answer_pattern", optional=True))
        except UserError as error:
            if not keep_errors:
                raise
            questions.append(Question(index, record, [], None, error=str(error)))
            continue
        questions.append(Question(index, record, token_ids, reference, pattern, turns, choices=choices))
        shapes.append(shape)
        unread = with_unread(unread, others)
    require(questions, f"{source.name} is empty; it needs at least one prompt")
    require(shapes, str(questions[0].error))
    log.info(f"{source.name}: {len(shapes):,} prompts, read as {' and '.join(dict.fromkeys(shapes))}.")
    if unread:
        log.info(describe_unread(source.name, unread))
    if bad := [question.error for question in questions if question.error]:
        log.warning(f"{len(bad):,} more row(s) cannot be answered. The first: {bad[0]}")
    return questions


def warn_of_ungraded(name: str, questions: Sequence[Question]) -> None:
    """Accuracy leaves them out. A set with no answers at all is one for timing, and has no accuracy."""
    ungraded = [question for question in questions if question.reference is None and question.pattern is None]
    if 0 < len(ungraded) < len(questions) and not questions[0].turns:
        log.warning(
            f"{name}: {len(ungraded):,} of {len(questions):,} rows have no expected answer, and are not graded. "
            f"The first is row {ungraded[0].index + 1}."
        )


def question_from_document(index: int, document: Documents, codec: Codec) -> Question:
    """What precedes a document's first answer, or the first few tokens of plain text."""
    token_ids, supervised = document.token_ids.tolist(), document.supervised.tolist()
    start = supervised.index(True) or min(PLAIN_TEXT_PROMPT_LENGTH, max(len(token_ids) // 2, 1))
    end = start + len(list(takewhile(bool, supervised[start:])))
    prompt = token_ids[:start]
    return Question(index, {"prompt": codec.decode(prompt)}, prompt, codec.decode(token_ids[start:end]))


def _pattern(text: Any) -> re.Pattern[str] | None:
    if text is None or text == "":  # as a table's empty cell
        return None
    try:
        return re.compile(as_text(text, "answer_pattern"))
    except (re.error, OverflowError, RecursionError) as error:
        raise UserError(f"answer_pattern is not a regular expression: {error}") from error


def _prompt_and_reference(content: Content, codec: Codec, context_length: int) -> tuple[list[int], str | None]:
    def check_length(characters: int) -> None:
        require(
            characters <= MAX_CHARACTERS_PER_TOKEN * context_length,
            f"the prompt has {characters:,} characters, far more than the model's context of {context_length:,} "
            "tokens holds; shorten it",
        )

    match content:
        case Text(text):
            check_length(len(text))
            require(text.strip(), "the prompt is empty; give it some text")
            return codec.encode_text(text, special_tokens=True), None
        case Exchange(prompt, answer, tools):
            check_length(characters_of(Exchange(prompt, None, tools)))
            return codec.encode_prompt(prompt, tools), answer if answer and answer.strip() else None
        case Prediction():
            return prediction_ids(content, codec)[0], content.text
        case Conversation(messages, tools):
            is_answered = (last := messages[-1])["role"] == "assistant"
            history = messages[:-1] if is_answered else messages
            check_length(characters_of(Conversation(history, tools)))
            prompt_ids = codec.encode_prompt(history, tools)
            if not is_answer(last) or "tool_calls" not in last:
                return prompt_ids, last["content"] if is_answer(last) and last["content"].strip() else None
            check_length(characters_of(Conversation([last], None)))
            # A call is expected in the form in which the model would write it.
            context = [message | {"weight": 0} for message in history]
            [(_, answer)] = codec.render_conversation([*context, last | {"weight": 1}], tools)
            return prompt_ids, codec.decode(codec.encode_text(answer, special_tokens=False))
