"""The DataModule that every method shares."""

import hashlib
import inspect
import logging
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from fractions import Fraction
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer

from lit_dlm import ranks
from lit_dlm.data.batching.batch import Documents
from lit_dlm.data.batching.examples import Examples
from lit_dlm.data.batching.loaders import InOrder, Sharing, TrainingLoader, TrainingSteps, ValidationLoader
from lit_dlm.data.batching.mixture import token_shares
from lit_dlm.data.batching.training_data import TrainingData, describe
from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.chat.schemas import describe_unread
from lit_dlm.data.questions import Question, question_from_document, read_questions, warn_of_ungraded
from lit_dlm.data.readers.inputs import (
    InMemory,
    SourceLike,
    WeightedSource,
    as_source,
    as_training_source,
    weighted_sources,
)
from lit_dlm.data.readers.options import ReadOptions
from lit_dlm.data.readers.sources import Source, check_names, open_source
from lit_dlm.data.token_cache.cache import cached_corpus
from lit_dlm.data.token_cache.corpus import Corpus
from lit_dlm.data.token_cache.replays import REPLAY, TURN_COUNTS
from lit_dlm.data.token_cache.tokenising import Lengths, Overlong
from lit_dlm.data.token_cache.writing import Recipe
from lit_dlm.digests import digest
from lit_dlm.errors import SharedError, require

log = logging.getLogger(__name__)

VALIDATION_PROMPTS = 4
#: Today, to a chat template that prints the date. With the real one, the held-out rows would change daily.
TRAINING_DATE = date(2025, 1, 1)


class _Attachment(NamedTuple):
    codec: Codec
    context_length: int
    given_seed: int | None
    branches: bool

    @property
    def seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.given_seed is None else self.given_seed


class DataModule(LightningDataModule):
    """Training data and prompts.

    A source is a file, folder or pattern (JSON Lines, JSON, CSV, TSV, .txt, Parquet, each also as .gz),
    `-` or `stdin:csv` and the like for standard input, `hub:repo[:config]:split`,
    `builtin:word_problems:train|val|test`, or `calculations:train|val|test[:source]`.

    Args:
        train: The source to train on, or a mixture: a list of `source`, `weight` and perhaps `text_field`,
            `fields` or `encoding`.
        val: The source to validate on, used whole. Without one, part of `train` is held out.
        test: The source of prompts and expected answers for `test`.
        predict: The source of prompts for `predict`.
        max_length: The most tokens in an example. Plain text is packed into windows of this length.
        batch_size: Examples per optimiser step, over all devices and accumulation. In `test` and
            `predict`, the prompts that are decoded together.
        val_size: The most rows to hold out when there is no `val`. Never more than a tenth are.
        limit: Use only this many leading rows of `test` and `predict`.
        samples: In `test`, the answers to each prompt, for pass@k.
        replay: In `test` and `predict`, answer every turn of each conversation, one after the other.
        overlong: What to do with a chat example that is longer than `max_length`.
        num_workers: Threads that fetch training batches ahead. The stream is the same for any number.
        cache_dir: Where tokens are cached. By default $LIT_DLM_CACHE, or else ~/.cache/lit_dlm.
        token_budget: Train on this many tokens. It sets the number of steps, and how much of a source is read.
        fields: Your files' names for the usual fields, such as {prompt: problem, answer: solution}.
        encoding: Of every text file, such as cp1252 for Windows-1252. By default UTF-8, -16 or -32.
    """

    def __init__(
        self,
        train: SourceLike | list[WeightedSource] | None = None,
        val: SourceLike | None = None,
        test: SourceLike | None = None,
        predict: SourceLike | None = None,
        max_length: int = 1024,
        batch_size: int = 8,
        val_size: int = 256,
        limit: int | None = None,
        samples: int = 1,
        replay: bool = False,
        overlong: Literal["error", "truncate", "skip"] = "error",
        num_workers: int = 0,
        cache_dir: str | None = None,
        token_budget: float | None = None,
        fields: dict[str, str] | None = None,
        encoding: str | None = None,
    ) -> None:
        super().__init__()
        require(max_length >= 2, f"data.max_length must be at least 2, not {max_length}")
        require(batch_size >= 1, f"data.batch_size must be at least 1, not {batch_size}")
        require(val_size >= 1, f"data.val_size must be at least 1, not {val_size}")
        require(limit is None or limit >= 1, f"data.limit must be at least 1 or null, not {limit}")
        require(samples >= 1, f"data.samples must be at least 1, not {samples}")
        require(samples == 1 or not replay, "data.samples must be 1 with data.replay")
        require(overlong in get_args(Overlong), f"data.overlong must be error, truncate or skip, not {overlong}")
        require(num_workers >= 0, f"data.num_workers must be at least 0, not {num_workers}")
        require(
            token_budget is None or 1 <= token_budget < math.inf,
            f"data.token_budget must be at least 1 or null, not {token_budget}",
        )
        self._options = ReadOptions(fields, encoding)
        self.token_budget = None if token_budget is None else round(token_budget)
        self.train = None if train is None else as_training_source(train, (fields or {}).values())
        self.val = None if val is None else as_source(val, "data.val")
        self.test = None if test is None else as_source(test, "data.test")
        self.predict = None if predict is None else as_source(predict, "data.predict")
        self.max_length = max_length
        self.batch_size = batch_size
        self.val_size = val_size
        self.limit = limit
        self.samples = samples
        self.replay = replay
        self.overlong = overlong
        self.num_workers = num_workers
        self.cache_dir = cache_dir
        self.fields = fields
        self.encoding = encoding
        self.unanswered: Sequence[int] | None = None  # of the prompts of `predict`, if not all
        self._attachment: _Attachment | None = None
        self._training: TrainingData | None = None
        self._validation: Examples | None = None
        self._prompts: dict[str, list[Question]] = {}
        self._restored_step = 0
        self._as_first_released = False
        #: Today, for the prompts of `test` and `predict`. All of a command's have the same.
        self.prompt_date = date.today()

    @property
    def trainer(self) -> Trainer | None:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        self._trainer = trainer
        # No hook runs before Lightning, seeing no limit of its own, would warn and make one up.
        if isinstance(trainer, Trainer) and self.token_budget and trainer.max_epochs is None:
            trainer.fit_loop.max_epochs = -1

    def settings(self) -> dict[str, Any]:
        """The `data` section of a config, as the command line writes it. A source that is in memory is None."""
        return {name: _setting(name, getattr(self, name)) for name in inspect.signature(DataModule).parameters}

    def attach(self, codec: Codec, context_length: int, seed: int | None, *, branches: bool = False) -> None:
        """Say which model the data is for, and if it `reads_branches`. A trainer's model takes any other's place."""
        attachment = _Attachment(codec, context_length, seed, branches)
        if self._attachment is None or self._attachment._replace(given_seed=seed) != attachment:
            self._training, self._validation, self._prompts = None, None, {}
        self._attachment = attachment

    def read_as_first_released(self, wanted: bool) -> bool:
        """For a run of the first release: use its token cache and its end of plain text. Returns if that is new."""
        if is_new := wanted != self._as_first_released:
            self._as_first_released, self._training, self._validation = wanted, None, None
        return is_new

    def date_prompts(self, day: date) -> None:
        """For a file of predictions that was begun on that day."""
        if day != self.prompt_date and self._attached().codec.prints_date:
            self.prompt_date, self._prompts = day, {}

    def setup(self, stage: str) -> None:
        self._restored_step = 0
        model: Any = getattr(self.trainer, "lightning_module", None)
        if self._attachment and hasattr(model, "codec"):
            branches = getattr(model, "reads_branches", False)
            if model.codec is not self._attachment.codec or branches != self._attachment.branches:
                self.attach(model.codec, model.context_length, self._attachment.given_seed, branches=branches)
        if self.trainer is not None and self.trainer.world_size > 1:
            splits = {"fit": ("train", "val"), "validate": ("val" if self.val else "train",)}.get(stage, (stage,))
            for split in splits:
                check_names(getattr(self, split), self.trainer.world_size)
        self.date_prompts(ranks.gather(self.prompt_date)[0])
        with ranks.together():
            own = self._load_for(stage)
        if len(set(found := ranks.gather(own))) > 1:
            other = next(rank for rank, theirs in enumerate(found) if theirs != found[0])
            raise SharedError(
                f"The data of rank {other} is not that of rank 0. Give every node the same files and tokenizer, and "
                "delete any token cache of a Hub data set that has changed."
            )

    def _load_for(self, stage: str) -> object:
        """Returns what the ranks must agree on."""
        if stage == "fit":
            self.load_training_data()
            return self.fingerprint()
        if stage == "validate":
            return self._val().digest()
        questions = self.prompts("test" if stage == "test" else "predict")
        return ranks.count() > 1 and digest([(question.token_ids, question.reference) for question in questions])

    def load_training_data(self, workers: int = 1) -> None:
        """Tokenise or open the training and validation data, and raise whatever is wrong with them."""
        if self._training is None:
            # A misspelt name should not wait for another source to be tokenised.
            check_names(self.train)
            check_names(self.val)
        self._train(workers)
        self._val(workers)

    def fingerprint(self) -> str:
        """Of the training and validation tokens, wherever they came from, and of the mixture's weights."""
        return hashlib.sha256(self._train().digest() + self._val().digest()).hexdigest()

    @property
    def train_examples(self) -> int:
        return len(self._train().examples)

    @property
    def budget_steps(self) -> int | None:
        """The number of steps that comes nearest to `token_budget`."""
        return None if self.token_budget is None else self.steps_for(self.token_budget)

    def steps_for(self, tokens: float) -> int:
        return self._train().steps_for(round(tokens), self.batch_size)

    def epoch_steps(self, limit: float = 1.0) -> Fraction:
        """The steps of one pass over the training data. `limit` is a share of them, or as an integer their most."""
        whole = Fraction(self.train_examples, self.batch_size)
        if isinstance(limit, int):
            return min(whole, Fraction(limit))
        return whole if limit == 1 else Fraction(max(1, int(limit * whole)))

    def train_documents(self) -> Iterator[Documents]:
        """The training data a piece at a time, for statistics. Of a mixture or a huge source, a fixed sample."""
        return self._train().sample()

    def val_documents(self) -> Documents:
        examples = self._val()
        return examples.gather(np.arange(len(examples)))[0].apart()

    def prompts(self, split: Literal["val", "test", "predict"]) -> list[Question]:
        """The questions of `test` or `predict`, or a few from the validation data to show samples with."""
        codec = self._attached().codec
        if split not in self._prompts:
            if split == "val":
                examples = self._val()
                leading = np.arange(min(len(examples), VALIDATION_PROMPTS))
                documents = [examples.gather(example)[0].select(range(1)) for example in leading[:, None]]
                questions = [question_from_document(*numbered, codec) for numbered in enumerate(documents)]
            else:
                questions = self.read_questions(split, self.limit, replay=self.replay)
                if split == "test":
                    warn_of_ungraded(self._source(split).name, questions)
            self._prompts[split] = questions
        return self._prompts[split]

    def read_questions(self, split: str, limit: int | None, *, replay: bool = False) -> list[Question]:
        """The leading rows of a split's source. A bad row stops only `test`. Elsewhere it has an `error`."""
        (codec, context_length, *_), fields = self._attached(), self._options.fields
        return read_questions(
            self._source(split),
            codec.on(self.prompt_date),
            context_length,
            limit,
            fields=fields,
            replay=replay,
            keep_errors=split != "test",
        )

    def train_dataloader(self) -> TrainingLoader:
        training, seed = self._train(), self._attached().seed
        overfit = self.trainer.overfit_batches if self.trainer else 0  # type: ignore[attr-defined]
        period = math.ceil(self.epoch_steps(overfit)) if overfit else None
        steps = TrainingSteps(training.examples, training.mixture(seed), self._sharing(), seed, period)
        return TrainingLoader(steps, self._first_step, self.num_workers)

    def val_dataloader(self) -> ValidationLoader:
        return ValidationLoader(self._val(), self._sharing())

    def test_dataloader(self) -> InOrder:
        return InOrder(self.prompts("test"))

    def predict_dataloader(self) -> InOrder:
        return InOrder([self.prompts("predict")[place] for place in self.places_to_predict()])

    def places_to_predict(self) -> Sequence[int]:
        return range(len(self.prompts("predict"))) if self.unanswered is None else self.unanswered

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
        alike = getattr(trainer.strategy, "ranks_per_sequence", 1)  # so many ranks take the same examples
        rank, count = trainer.global_rank // alike, trainer.world_size // alike
        return Sharing(self.batch_size, rank, count, trainer.accumulate_grad_batches)

    def _attached(self) -> _Attachment:
        if self._attachment is None:
            if self.trainer is None:
                raise RuntimeError("Call attach(codec, context_length, seed) first, or use a Trainer.")
            model: Any = self.trainer.lightning_module
            self._attachment = _Attachment(
                model.codec, model.context_length, None, getattr(model, "reads_branches", False)
            )
        return self._attachment

    def _source(self, split: str) -> Source:
        name = getattr(self, split)
        require(name is not None, f"there is no {split} data; give it with --data.{split}")
        return open_source(name, self._options)

    def _train(self, workers: int = 1) -> TrainingData:
        if self._training is None:
            self._training = self._open_training(self.token_budget or math.inf, workers)
            self._training.announce(self.batch_size, self.budget_steps)
        return self._training

    def _val(self, workers: int = 1) -> Examples:
        if self._validation is None:
            require(self.train or self.val, "there is no val data; give it with --data.val")
            if self.val is None:
                # The held-out rows come with the first shard, so `validate` reads no further.
                self._validation = (self._training or self._open_training(0, workers)).held_out(self.val_size)
            else:
                corpus = self._corpus(WeightedSource(self.val), math.inf, 0, workers)
                self._validation = Examples(corpus.shards)
                log.info(f"{self.val}: {describe(corpus)}.")
        return self._validation

    def _open_training(self, budget: float, workers: int) -> TrainingData:
        entries = weighted_sources(self.train)
        require(entries, "there is no train data; give it with --data.train")
        shares, hold_out = token_shares(entries), self.val_size if self.val is None else 0
        # Steps and examples are whole, so a run may take a little more than its budget. It must not repeat for that.
        step, rounding = self.batch_size * self._lengths.window, len(entries) * self._lengths.window
        needs = [share * (budget + step) + rounding if budget else 1 for share in map(float, shares)]
        corpora = [self._corpus(entry, need, hold_out, workers) for entry, need in zip(entries, needs, strict=True)]
        return TrainingData([str(entry.source) for entry in entries], corpora, shares)

    @property
    def _lengths(self) -> Lengths:
        return Lengths(self.max_length, self._attached().context_length, self.overlong)

    def _corpus(self, entry: WeightedSource, tokens: float, hold_out: int, workers: int) -> Corpus:
        options = entry.options(self._options)
        source, lengths = open_source(entry.source, options), self._lengths
        codec = self._attached().codec.without_mask
        codec = codec.ending_texts_with_eos() if self._as_first_released else codec.on(TRAINING_DATE)
        recipe = Recipe(source, source.digest(), options, codec, lengths, hold_out, self._as_first_released)
        corpus = cached_corpus(recipe, tokens, self.cache_dir, workers)
        # Only now is it known that the source has replays. Any other has one cache for all methods.
        if REPLAY in corpus.report.shapes and not self._attached().branches:
            recipe = replace(recipe, lengths=replace(lengths, turns_apart=True))
            corpus = cached_corpus(recipe, tokens, self.cache_dir, workers)
        report = corpus.report
        if report.plain_text and lengths.window < self.max_length:
            log.warning(f"{source.name}: windows hold {lengths.window:,} tokens, which is the model's context.")
        if report.unread:
            log.info(describe_unread(source.name, report.unread))
        for count, what in (
            (report.failed, "line(s) skipped for holding an `error` of predict in place of an answer"),
            (report.empty_rows, "row(s) left out for having no text or no assistant's answer"),
            (report.unwanted, "row(s) left out for a `label` that is false or a `weight` of 0"),
            (report.truncated, f"example(s) truncated to data.max_length={self.max_length}"),
            (report.skipped, f"example(s) skipped for being longer than data.max_length={self.max_length}"),
            *((report.turns.get(kind, 0), text) for kind, text in TURN_COUNTS.items()),
        ):
            if count:
                log.warning(f"{source.name}: {count:,} {what}.")
        if report.copies:
            log.warning(f"{source.name}: left out {report.copies:,} document(s) that repeat held-out ones.")
        return corpus


def _setting(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [{key: _setting(key, item) for key, item in vars(entry).items()} for entry in value]
    if value is None or isinstance(value, InMemory):
        return None
    convert: Any = {"weight": float, "token_budget": float, "cache_dir": os.fspath, "fields": dict}.get(name)
    return convert(value) if convert else value
