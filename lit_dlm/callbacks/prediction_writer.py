"""The JSON Lines file that `predict` writes."""

import json
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from lit_dlm.data.questions import Question
from lit_dlm.decoding.results import Generation
from lit_dlm.errors import require
from lit_dlm.evaluation.replay import Replay
from lit_dlm.storage.locks import exclusive


class PredictionWriter(Callback):
    """Appends a line for each answer as it comes. `fingerprint` stands for the model and its settings."""

    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path, self.fingerprint = path, fingerprint

    def locked(self) -> AbstractContextManager[None]:
        return exclusive(self.path.with_name(f".{self.path.name}.lock"), f"Another process is writing {self.path}.")

    def resume(self, questions: Sequence[Question]) -> int:
        """How many of the questions the file answers already. A line that a kill cut short is dropped."""
        if not self.path.exists():
            return 0
        done = whole_bytes = 0
        with self.path.open("rb") as file:
            for line in file:
                opening = json.dumps({"index": done})[:-1].encode() + b', "input": '
                if not line.endswith(b"\n") and opening.startswith(line[: len(opening)]):
                    break
                self._check(line, done, questions)
                done, whole_bytes = done + 1, whole_bytes + len(line)
        if whole_bytes < self.path.stat().st_size:
            os.truncate(self.path, whole_bytes)
        return min(done, len(questions))

    def on_predict_batch_end(  # type: ignore[override]
        self, trainer: Trainer, module: LightningModule, answer: Generation | Replay, question: Question, *_: Any
    ) -> None:
        if not trainer.is_global_zero:
            return
        record = {
            "index": question.index,
            "input": question.record,
            "prompt_token_ids": question.token_ids,
            **asdict(answer),
            "fingerprint": self.fingerprint,
        }
        # A lone surrogate in the input has no UTF-8 form. This handler writes it as its JSON escape.
        with self.path.open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(json.dumps(record, ensure_ascii=False) + "\n")

    def _check(self, line: bytes, index: int, questions: Sequence[Question]) -> None:
        where, remedy = f"{self.path}, line {index + 1},", "Name another --output, or delete the file."
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        require(
            isinstance(record, dict) and record.get("index") == index,
            f"{where} is not from `predict`. {remedy}",
        )
        require(
            record.get("fingerprint") == self.fingerprint,
            f"{where} is from another model, seed or sampler settings. {remedy}",
        )
        if index < len(questions):
            question = questions[index]
            same_input = json.dumps(record.get("input")) == json.dumps(question.record)
            require(
                same_input and record.get("prompt_token_ids") == question.token_ids,
                f"{where} answers another prompt. {remedy}",
            )
