"""Answering validation problems in the middle of a run, under one sampler or a grid of them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from lit_dlm.callbacks.overrides import label, replaced
from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.module import DataModule
from lit_dlm.data.questions import Question, question_from_document
from lit_dlm.data.readers.sources import is_on_hub
from lit_dlm.engine.stepping.stepper import Stepper
from lit_dlm.errors import require
from lit_dlm.evaluation.answering import answer
from lit_dlm.evaluation.outcomes import figures
from lit_dlm.methods.base import Method

# The weights change before any of these would pay.
IN_TRAINING: dict[str, Any] = {"cuda_graphs": False, "compile": False, "int8": False}
# No times: the ranks and the training around them would decide those.
MEASURES = {name: name for name in ("accuracy", "tpf", "passes", "new_tokens", "cut_off")} | {"drafter/tau": "tau"}


class Answered(NamedTuple):
    figures: dict[str, float]  # over all ranks
    stepper: Stepper  # this rank's


class Problems:
    """The first `count` validation problems, to answer during a run. They get the same seeds every time."""

    def __init__(self, count: int, batch_size: int) -> None:
        require(count >= 1, f"problems must be at least 1, not {count}.")
        require(batch_size >= 1, f"batch_size must be at least 1, not {batch_size}.")
        self.count, self.batch_size = count, batch_size
        self.questions: list[Question] = []
        self._loaded_for: tuple[DataModule, Codec] | None = None

    @property
    def are_graded(self) -> bool:
        """Whether any has an answer to compare with."""
        return any(question.reference is not None or question.pattern for question in self.questions)

    def load(self, module: Method, data: DataModule) -> None:
        """Read the problems. Call it from a study's `prepare`."""
        if self._loaded_for == (data, module.codec):
            return
        documents = data.val_documents()
        is_plain_text = documents.supervised[documents.starts].tolist()
        # `fit` must work offline, and the Hub would hand over a whole split for a few rows.
        if data.val is not None and not is_on_hub(data.val) and not any(is_plain_text):
            # Reading the validation data has refused bad rows already, or has counted them as left out.
            self.questions = [question for question in data.read_questions("val", self.count) if not question.error]
        else:
            self.questions = []
            for index, is_plain in enumerate(is_plain_text[: self.count]):
                question = question_from_document(index, documents.select(range(index, index + 1)), module.codec)
                # The rest of a text is not the one right answer to its opening.
                self.questions.append(replace(question, reference=None) if is_plain else question)
        self._loaded_for = data, module.codec

    def answer(self, module: Method, changes: Mapping[str, Any] | None = None) -> Answered:
        """Decode them with these changes to the module's sampler. All ranks call it, inside `module.decodable()`."""
        sampler = replaced(module.sampler, {**IN_TRAINING, **(changes or {})})
        with _without_warnings():  # the check before training has given them
            engine = module.loop(sampler, min(self.batch_size, len(self.questions)))
        outcomes = answer(engine, self.questions, range(len(self.questions)), seed=sampler.seed or 0)
        return Answered(figures(outcome.sums for outcome in outcomes), engine.stepper)


class Grid:
    """Every combination of some sampler settings' values. The last setting varies fastest."""

    def __init__(self, decode: Mapping[str, Sequence[Any]]) -> None:
        for key, values in decode.items():
            require(len(values), f"decode.{key} has no values.")
            require(len({label(value) for value in values}) == len(values), f"decode.{key} has a value twice.")
        self.keys = list(decode)
        self.points = [dict(zip(decode, values, strict=True)) for values in product(*decode.values())] if decode else []

    @property
    def name(self) -> str:
        """For a tag, such as `block_size,threshold`."""
        return ",".join(self.keys)

    def check(self, module: Method) -> None:
        """Refuse a point that the module cannot decode with."""
        for point in self.points:
            module.stepper(replaced(module.sampler, point))

    def measure(self, module: Method, problems: Problems) -> list[dict[str, float]]:
        """Answer the problems at each point. Returns its accuracy, tokens per forward and other `MEASURES`."""
        with module.decodable():
            answered = [problems.answer(module, point).figures for point in self.points]
        return [{ours: found[name] for name, ours in MEASURES.items() if name in found} for found in answered]

    def scalars(self, group: str, results: Sequence[Mapping[str, float]]) -> dict[str, float]:
        """What `measure` gave, by tags such as `GROUP/accuracy/threshold=0.9`."""
        return {
            f"{group}/{name}/{point_label(point)}": value
            for point, result in zip(self.points, results, strict=True)
            for name, value in result.items()
        }

    def lines(self, results: Sequence[Mapping[str, float]]) -> dict[str, dict[str, Mapping[str, float]]]:
        """For a figure: by the other settings, and then by the value of the last."""
        lines: dict[str, dict[str, Mapping[str, float]]] = {}
        for point, result in zip(self.points, results, strict=True):
            others = point_label({key: point[key] for key in self.keys[:-1]})
            lines.setdefault(others, {})[label(point[self.keys[-1]])] = result
        return lines


@contextmanager
def _without_warnings() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def point_label(point: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={label(value)}" for key, value in point.items())
