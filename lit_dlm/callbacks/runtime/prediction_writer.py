"""The JSON Lines file that `predict` writes."""

import json
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from lit_dlm.data.questions import Question
from lit_dlm.errors import require
from lit_dlm.evaluation.outcomes import Answer, Failure
from lit_dlm.storage import source_code
from lit_dlm.storage.atomic import replacing, writing
from lit_dlm.storage.integrity import MAX_JSON_BYTES
from lit_dlm.storage.locks import sole_writer


class PredictionWriter(Callback):
    """Appends a line for each answer as it comes. `fingerprint` stands for the model and its settings."""

    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path, self.fingerprint = path, fingerprint
        #: What the chat template takes for today, if it prints that.
        self.date: date | None = None
        self.errors: list[str] = []
        self._kept_code: set[str] = set()
        self._retries: dict[int, bytes | None] = {}  # the new lines for those that hold an error

    def locked(self) -> AbstractContextManager[None]:
        return sole_writer(self.path)

    def begun_on(self) -> date | None:
        """The date in the file's first line, if there is one. `resume` finds any fault."""
        with suppress(OSError, ValueError, TypeError, KeyError, RecursionError), self.path.open("rb") as file:
            return date.fromisoformat(json.loads(file.readline(MAX_JSON_BYTES))["date"])
        return None

    def resume(self, questions: Sequence[Question]) -> list[int]:
        """The questions that the file does not answer: those that failed, which may have been mended, and those
        after its end. A line that a kill cut short is dropped."""
        done = whole_bytes = 0
        if self.path.exists():
            with self.path.open("rb") as file:
                for line in iter(lambda: file.readline(MAX_JSON_BYTES), b""):
                    opening = json.dumps({"index": done})[:-1].encode() + b', "input": '
                    if not line.endswith(b"\n") and opening.startswith(line[: len(opening)]):
                        break
                    self._check(line, done, questions)
                    done, whole_bytes = done + 1, whole_bytes + len(line)
            if whole_bytes < self.path.stat().st_size:
                os.truncate(self.path, whole_bytes)
        source_code.warn_if_other(self.path, self._kept_code)
        return [*self._retries, *range(done, len(questions))]

    def on_predict_batch_end(  # type: ignore[override]
        self, trainer: Trainer, module: LightningModule, answer: Answer, question: Question, *_: Any
    ) -> None:
        if isinstance(answer, Failure):
            self.errors.append(answer.error)
        if not trainer.is_global_zero:
            return
        record = {
            "index": question.index,
            "input": question.record,
            "prompt_token_ids": question.token_ids,
            **asdict(answer),
            **({"date": self.date.isoformat()} if self.date else {}),
            "fingerprint": self.fingerprint,
            "code": source_code.FINGERPRINT,
        }
        # A lone surrogate in the input has no UTF-8 form. This handler writes it as its JSON escape.
        line = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        if question.index not in self._retries:
            with writing(self.path), self.path.open("ab") as file:
                file.write(line)
            return
        self._retries[question.index] = line
        if question.index == next(reversed(self._retries)):
            with replacing(self.path) as partial, self.path.open("rb") as old, partial.open("wb") as new:
                new.writelines(self._retries.get(index) or line for index, line in enumerate(old))

    def _check(self, line: bytes, index: int, questions: Sequence[Question]) -> None:
        where, remedy = f"{self.path}, line {index + 1},", "Name another --output, or delete the file."
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        require(
            isinstance(record, dict) and record.get("index") == index and line.endswith(b"\n"),
            f"{where} is not from `predict`. {remedy}",
        )
        require(
            record.get("fingerprint") == self.fingerprint,
            f"{where} is from another model, seed or sampler settings. {remedy}",
        )
        if index >= len(questions):
            return
        if "error" in record:
            self._retries[index] = None
            return
        question = questions[index]
        same_input = json.dumps(record.get("input")) == json.dumps(question.record)
        require(
            same_input and record.get("prompt_token_ids") == question.token_ids,
            f"{where} answers another prompt. {remedy}",
        )
        self._kept_code.add(str(record.get("code")))
