"""The DataModule that every method shares."""

import hashlib
import logging
import os
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from lit_dlm.data.batch import Documents
from lit_dlm.data.cache import TokenFile, cached_tokens, default_cache_dir
from lit_dlm.data.codec import Codec
from lit_dlm.data.examples import Examples, hold_out
from lit_dlm.data.loaders import Sharing, TrainingLoader, TrainingSteps, ValidationLoader, one_by_one
from lit_dlm.data.questions import Question, question_from_document, read_questions
from lit_dlm.data.sources import Source, open_source
from lit_dlm.data.tokenising import Lengths, Overlong
from lit_dlm.errors import require

log = logging.getLogger(__name__)

VALIDATION_PROMPTS = 4
EXAMPLES_PER_PIECE = 1024


class _Attachment(NamedTuple):
    codec: Codec
    context_length: int
    seed: int


class DataModule(LightningDataModule):
    """Training data and prompts.

    A source is a file or folder (JSON Lines, JSON, .txt, Parquet, each also as .gz),
    `hub:repo[:config]:split`, or `builtin:word_problems:train|val|test`.

    Args:
        train: The source to train on.
        val: The source to validate on, used whole. Without one, part of `train` is held out.
        test: The source of prompts and expected answers for `test`.
        predict: The source of prompts for `predict`.
        max_length: The most tokens in an example. Plain text is packed into windows of this length.
        batch_size: Examples per optimiser step, over all devices and accumulation. In `test` and
            `predict`, the prompts that are decoded together.
        val_size: The most rows to hold out when there is no `val`. Never more than a tenth are.
        limit: Use only this many leading rows of `test` and `predict`.
        replay: In `test` and `predict`, answer every turn of each conversation, one after the other.
        overlong: What to do with a chat example that is longer than `max_length`.
        num_workers: Processes that fetch training batches. The stream is the same for any number.
        cache_dir: Where tokens are cached. By default $LIT_DLM_CACHE, or else ~/.cache/lit_dlm.
    """

    def __init__(
        self,
        train: str | None = None,
        val: str | None = None,
        test: str | None = None,
        predict: str | None = None,
        max_length: int = 1024,
        batch_size: int = 8,
        val_size: int = 256,
        limit: int | None = None,
        replay: bool = False,
        overlong: Literal["error", "truncate", "skip"] = "error",
        num_workers: int = 0,
        cache_dir: str | None = None,
    ) -> None:
        super().__init__()
        require(max_length >= 2, f"data.max_length must be at least 2, not {max_length}")
        require(batch_size >= 1, f"data.batch_size must be at least 1, not {batch_size}")
        require(val_size >= 1, f"data.val_size must be at least 1, not {val_size}")
        require(limit is None or limit >= 1, f"data.limit must be at least 1 or null, not {limit}")
        require(overlong in get_args(Overlong), f"data.overlong must be error, truncate or skip, not {overlong}")
        require(num_workers >= 0, f"data.num_workers must be at least 0, not {num_workers}")
        self.train, self.val, self.test, self.predict = train, val, test, predict
        self.max_length = max_length
        self.batch_size = batch_size
        self.val_size = val_size
        self.limit = limit
        self.replay = replay
        self.overlong = overlong
        self.num_workers = num_workers
        self.cache_dir = cache_dir
        self.skip_predictions = 0  # leading prompts that `predict` has answered already
        self._attachment: _Attachment | None = None
        self._examples: dict[str, Examples] = {}
        self._prompts: dict[str, list[Question]] = {}
        self._restored_step = 0

    def attach(self, codec: Codec, context_length: int, seed: int) -> None:
        """Say which model the data is for. If nobody does, it is the trainer's."""
        if self._attachment is None or self._attachment[:2] != (codec, context_length):
            self._examples, self._prompts = {}, {}
        self._attachment = _Attachment(codec, context_length, seed)

    def setup(self, stage: str) -> None:
        self._restored_step = 0
        if stage == "fit":
            self.load_training_data()
        elif stage == "validate":
            self._split("val")
        else:
            self.prompts("test" if stage == "test" else "predict")

    def load_training_data(self) -> None:
        """Tokenise or open the training and validation data, and raise whatever is wrong with them."""
        if self.val is not None and "val" not in self._examples:
            self._source("val")  # A misspelt name should not wait for `train` to be tokenised.
        self._split("train")
        self._split("val")

    def fingerprint(self) -> str:
        """Of the training and validation tokens, wherever they came from."""
        return hashlib.sha256(self._split("train").digest() + self._split("val").digest()).hexdigest()

    @property
    def train_examples(self) -> int:
        return len(self._split("train"))

    def train_documents(self) -> Iterator[Documents]:
        """All of the training data, a piece at a time."""
        examples = self._split("train")
        for first in range(0, len(examples), EXAMPLES_PER_PIECE):
            yield examples.gather(np.arange(first, min(first + EXAMPLES_PER_PIECE, len(examples))))[0]

    def val_documents(self) -> Documents:
        examples = self._split("val")
        return examples.gather(np.arange(len(examples)))[0]

    def prompts(self, split: Literal["val", "test", "predict"]) -> list[Question]:
        """The questions of `test` or `predict`, or a few from the validation data to show samples with."""
        codec, context_length, _ = self._attached()
        if split not in self._prompts:
            if split == "val":
                examples = self._split("val")
                leading = np.arange(min(len(examples), VALIDATION_PROMPTS))
                documents = [examples.gather(example)[0].select(range(1)) for example in leading[:, None]]
                questions = [question_from_document(*numbered, codec) for numbered in enumerate(documents)]
            else:
                questions = read_questions(self._source(split), codec, context_length, self.limit, replay=self.replay)
            self._prompts[split] = questions
        return self._prompts[split]

    def train_dataloader(self) -> TrainingLoader:
        steps = TrainingSteps(self._split("train"), self._sharing(), self._attached().seed)
        return TrainingLoader(steps, self._first_step, self.num_workers)

    def val_dataloader(self) -> ValidationLoader:
        return ValidationLoader(self._split("val"), self._sharing())

    def test_dataloader(self) -> DataLoader:
        return one_by_one(self.prompts("test"))

    def predict_dataloader(self) -> DataLoader:
        return one_by_one(self.prompts("predict")[self.skip_predictions :])

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        # A method draws its noise and lays out its sequences on the host, and moves only the result.
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._first_step()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Lightning may fetch the first batch while it sets up the optimiser, before global_step is restored.
        self._restored_step = state_dict["step"]

    def _first_step(self) -> int:
        return max(self.trainer.global_step if self.trainer else 0, self._restored_step)

    def _sharing(self) -> Sharing:
        if (trainer := self.trainer) is None:
            return Sharing(self.batch_size)
        return Sharing(self.batch_size, trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches)

    def _attached(self) -> _Attachment:
        if self._attachment is None:
            if self.trainer is None:
                raise RuntimeError("Call attach(codec, context_length, seed) first, or use a Trainer.")
            model: Any = self.trainer.lightning_module
            seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
            self._attachment = _Attachment(model.codec, model.context_length, seed)
        return self._attachment

    def _source(self, split: str) -> Source:
        name = getattr(self, split)
        require(name is not None, f"there is no {split} data; give it with --data.{split}")
        return open_source(str(name))

    def _split(self, split: Literal["train", "val"]) -> Examples:
        if split not in self._examples:
            require(self.train or self.val or split == "train", "there is no val data; give it with --data.val")
            if self.val is None:
                self._examples = self._divide(self._tokens("train"))
            else:
                file = self._tokens(split)
                self._examples[split] = Examples.of(file, np.arange(len(file.rows)), self._lengths.window)
                log.info(f"{getattr(self, split)}: {_describe(self._examples[split])}.")
        return self._examples[split]

    def _divide(self, file: TokenFile) -> dict[str, Examples]:
        kept, held = hold_out(file, self.val_size)
        require(
            len(kept),
            f"{self.train} has too few distinct rows to hold one out; add rows or give --data.val",
        )
        train, val = (Examples.of(file, pieces, self._lengths.window) for pieces in (kept, held))
        log.info(f"{self.train}: {_describe(train)}; {len(val):,} more are held out for validation.")
        if copies := len(file.rows) - len(kept) - len(held):
            log.warning(f"{self.train}: left out {copies:,} document(s) that repeat held-out ones.")
        return {"train": train, "val": val}

    @property
    def _lengths(self) -> Lengths:
        return Lengths(self.max_length, self._attached().context_length, self.overlong)

    def _tokens(self, split: str) -> TokenFile:
        source, lengths = self._source(split), self._lengths
        file = cached_tokens(source, self._attached().codec, lengths, self.cache_dir or default_cache_dir())
        report = file.report
        if report.plain_text and lengths.window < self.max_length:
            log.warning(f"{source.name}: windows hold {lengths.window:,} tokens, which is the model's context.")
        for count, what in (
            (report.empty_rows, "row(s) left out for having no text or no assistant's answer"),
            (report.truncated, f"example(s) truncated to data.max_length={self.max_length}"),
            (report.skipped, f"example(s) skipped for being longer than data.max_length={self.max_length}"),
        ):
            if count:
                log.warning(f"{source.name}: {count:,} {what}.")
        return file


def _describe(examples: Examples) -> str:
    shapes = " and ".join(examples.file.report.shapes)
    return f"read as {shapes}, {len(examples):,} examples of {examples.lengths.sum():,} tokens in all"
