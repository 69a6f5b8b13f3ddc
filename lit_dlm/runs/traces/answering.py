"""Several conversations at once, and the turns of each in order, so that a prefix cache reads its history once."""

import json
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from itertools import islice
from typing import Any, NamedTuple

from tqdm import tqdm

from lit_dlm.data.chat.messages import Message
from lit_dlm.data.chat.padding import without_padding
from lit_dlm.data.chat.schemas import recognise
from lit_dlm.data.chat.tools import Tools
from lit_dlm.data.chat.turns import Turn, is_replay, turns_of
from lit_dlm.data.module import TRAINING_DATE
from lit_dlm.data.readers.options import ReadOptions
from lit_dlm.data.readers.sources import open_source
from lit_dlm.data.rows import located
from lit_dlm.engine.row import make_requests
from lit_dlm.errors import UserError
from lit_dlm.methods.base import Method
from lit_dlm.runs.traces.answer_file import AnswerFile
from lit_dlm.seeds import derive_seed

log = logging.getLogger(__name__)

#: A conversation's number, its history and its tools → the answer to store, or None if it has outgrown the context.
Answerer = Callable[[int, list[Message], Tools | None], dict[str, Any] | None]


class Unavailable(UserError):
    """No other turn would fare better."""


class Trace(NamedTuple):
    record: dict[str, Any]
    turns: list[Turn]


def read_traces(name: str, options: ReadOptions, limit: int | None) -> Iterator[Trace]:
    for row in islice(open_source(name, options).rows(as_prompts=True), limit):
        # As it will be stored, since training renders the history from that.
        asked = row.record["input"] if is_replay(row.record) else row.record
        record = json.loads(json.dumps(without_padding(asked), default=str))
        with located(row.where):
            turns = turns_of(recognise(record, options.fields, as_prompts=True).content)
        yield Trace(record, turns)


def own_answerer(model: Method, batch_size: int) -> Answerer:
    engine, codec, seed = model.engine(batch_size=batch_size), model.codec.on(TRAINING_DATE), model.decoding_seed

    def answer(index: int, history: list[Message], tools: Tools | None) -> dict[str, Any] | None:
        if len(prompt := codec.encode_prompt(history, tools)) >= model.context_length:
            return None
        [generation] = engine.run(make_requests([prompt], derive_seed(seed, index)))
        return asdict(generation)

    return answer


def answer_all(traces: Sequence[Trace], answerer: Answerer, file: AnswerFile, batch_size: int) -> None:
    """The turns that the file has no answer to. If this is stopped, the answers under way are still stored."""
    stopped = threading.Event()
    bar = tqdm(total=sum(len(trace.turns) for trace in traces), unit=" turns", leave=False, disable=None)

    def play(index: int) -> None:
        history: list[Message] = []
        for number, turn in enumerate(traces[index].turns):
            history += turn.messages
            if stopped.is_set():
                return
            if (answer := file.answer(index, number)) is None:
                try:
                    answer = answerer(index, history, turn.tools)
                except Unavailable:
                    stopped.set()
                    raise
                except UserError as error:
                    answer = {"error": str(error)}
                if answer is None:
                    return
                file.add(index, number, answer)
            bar.update()
            if (said := turn.said(answer)) is None:
                return
            history.append(said)

    with bar, ThreadPoolExecutor(batch_size) as pool:
        try:
            for future in as_completed([pool.submit(play, index) for index in range(len(traces))]):
                future.result()
        except KeyboardInterrupt:
            log.info("Waiting for the answers that are under way. Another Ctrl-C drops them.")
            raise
        finally:
            stopped.set()
