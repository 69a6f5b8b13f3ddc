"""How Lightning's four commands drive a method."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from lit_dlm.backbone.compiling import call_compiled, may_vary
from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.plain import separate_layers
from lit_dlm.backbone.transfer import map_tensors, upload
from lit_dlm.data.batching.batch import Batch
from lit_dlm.data.module import DataModule
from lit_dlm.data.questions import Question
from lit_dlm.engine.engine import Engine
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.scheduling.schedulers import Schedulers
from lit_dlm.evaluation.answering import answer
from lit_dlm.evaluation.metrics import Fraction, Ratios, add_up
from lit_dlm.evaluation.outcomes import Answer, Outcome, figures
from lit_dlm.evaluation.replay import Replaying
from lit_dlm.training.distributed.fsdp import FSDP
from lit_dlm.training.distributed.sharding import ShardPlan, is_sharded, shard, unsharded
from lit_dlm.training.gradients import GradientGate, spread_non_finite
from lit_dlm.training.lightning_internals import align_progress
from lit_dlm.training.optimizer import AdamW
from lit_dlm.training.steps import check_trainer, count_in_steps, validate_between_steps

Result = TypeVar("Result")


class TrainerHooks(LightningModule, ABC):
    backbone: Backbone
    optimizer: AdamW
    sampler: Sampler
    torch_compile: bool
    _schedulers: Schedulers
    gradient_norm: Tensor  # of the last step, before clipping
    #: Whether a plain `Sampler` decodes the model, one token at a time.
    has_autoregressive_mode = True
    #: Beside `forward`, the methods for which a sharded model gathers its root.
    entry_points = ("measures", "derived_measures")

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """This share's part of the step's `loss`, and of any other terms to log: they add up over shares."""

    @abstractmethod
    def measures(self, batch: Batch) -> dict[str, Fraction]:
        """This share's numerators and denominators of the validation measures."""

    @abstractmethod
    def loop(self, sampler: Sampler, batch_size: int) -> Engine: ...

    def launch(self, method: Callable[..., Result], *args: Any) -> Result:
        """Call the tensor work of a step on what the host has planned. In training it may be compiled as one graph.

        The method may not read a tensor's value, and only the first axis of a tensor may change between steps.
        """
        if torch.is_grad_enabled():
            self._schedulers.clear()  # a fused optimiser's step would go unnoticed
        args = map_tensors(partial(upload, device=self.backbone.device), args)
        if not (self.torch_compile and torch.is_grad_enabled()) or is_sharded(self):
            return method(*args)
        self.backbone.expect_update()
        # Copies, so that no graph depends on which arguments happen to be views of one another.
        return call_compiled(
            method, *map_tensors(lambda x: may_vary(x.clone(memory_format=torch.contiguous_format)), args)
        )

    def derived_measures(self, measures: dict[str, float]) -> dict[str, float]:
        """What else to log at the end of a validation."""
        return {}

    def prepare_for(self, data: DataModule) -> None:
        """Whatever has to be checked or made from the training data. It may be called more than once."""

    def schedule_position(self) -> tuple[int, int]:
        """The step and the length of the learning rate's schedule."""
        return self.global_step, self.trainer.max_steps

    def parameter_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.groups("backbone", self.parameters())

    def shard_plan(self) -> ShardPlan:
        return ShardPlan(separate_layers(self.backbone.transformer))

    @contextmanager
    def decodable(self) -> Iterator[None]:
        """For decoding during training. All ranks enter, and each may then decode as much or little as it likes."""
        with unsharded(self), self.trainer.precision_plugin.forward_context():
            try:
                yield
            finally:
                self._schedulers.clear()  # training needs the memory

    @property
    def context_length(self) -> int:
        return self.backbone.context_length

    @property
    def data(self) -> DataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def progress(self) -> float:
        """The share of the run's steps that are done, and 0 outside a run."""
        return self.global_step / self.trainer.max_steps if self._trainer and self.trainer.max_steps > 0 else 0.0

    @property
    def decoding_seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.sampler.seed is None else self.sampler.seed

    # fit

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if isinstance(trainer, Trainer):
            validate_between_steps(trainer)  # no hook runs before the callbacks' `setup`

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self._schedulers.clear()
            self.prepare_for(self.data)

    def configure_model(self) -> None:
        if self._trainer is None or self.trainer.state.fn not in ("fit", "validate") or is_sharded(self):
            return
        strategy, in_bf16 = self.trainer.strategy, self.trainer.precision == "bf16-mixed"
        frozen_dtype = torch.bfloat16 if in_bf16 and self.backbone.is_frozen else torch.float32
        backbone_weights = set(self.backbone.parameters())

        def set_precision(part: nn.Module) -> None:
            for weight in backbone_weights.intersection(part.parameters()):
                weight.data = weight.data.to(torch.float32 if weight.requires_grad else frozen_dtype)
                backbone_weights.remove(weight)  # or the whole weight would outlive its sharding

        if not isinstance(strategy, FSDP):
            set_precision(self)
            return
        plan, dtype = self.shard_plan(), torch.bfloat16 if in_bf16 else None
        self.backbone.may_fuse = self.backbone in plan.whole
        shard(self, plan, strategy.device_mesh, prepare=set_precision, compute_dtype=dtype, compiled=self.torch_compile)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        check_trainer(self.trainer)
        # Under fp16 a fused step would unscale the gradients itself, after we have clipped them.
        return self.optimizer.build(self.parameter_groups(), fused=self.trainer.precision != "16-mixed")

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is not None and "loops" in checkpoint:
            align_progress(checkpoint, self.trainer.accumulate_grad_batches)

    def on_fit_start(self) -> None:
        count_in_steps(self.trainer, self.data)
        self._gate = GradientGate(self.trainer.max_steps, loss_is_scaled=self.trainer.precision == "16-mixed")
        self.train()

    def training_step(self, batch: Batch) -> dict[str, Any]:
        self._schedulers.clear()
        self.optimizer.set_rates(self.trainer.optimizers[0], *self.schedule_position())
        terms = self(batch)
        # Lightning and DDP average over the shares, which should add up.
        shares = self.trainer.world_size * self.trainer.accumulate_grad_batches
        return {
            "loss": spread_non_finite(terms["loss"]) * shares,
            "terms": {name: term.detach() for name, term in terms.items()},
        }

    def configure_gradient_clipping(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        step, by_value = self.global_step + 1, gradient_clip_algorithm == "value"
        self.gradient_norm = self._gate(self.parameters(), step, gradient_clip_val, by_value)
        for logger in self.loggers if self._gate.skipped_in_a_row else ():
            logger.log_metrics({"train/skipped_in_a_row": self._gate.skipped_in_a_row}, step=step)

    def on_train_batch_end(self, *_: Any) -> None:
        # Lightning validates when it is told to stop, but not when it runs out of steps.
        self.trainer.should_stop |= self.global_step >= self.trainer.max_steps

    # validate

    def on_validation_epoch_start(self) -> None:
        self._ratios = Ratios(self.device, across_ranks=True)

    def validation_step(self, batch: Batch) -> None:
        self._ratios.update(self.measures(batch))

    def on_validation_epoch_end(self) -> None:
        measures = self._ratios.compute()
        self._log_figures("val", measures | self.derived_measures(measures))
        if is_sharded(self):
            self.reshard()  # type: ignore[operator]  # only a backward pass does so by itself

    # test and predict

    def on_test_start(self) -> None:
        places = range(int(self.trainer.num_test_batches[0]))
        self._begin_answering(self.data.prompts("test"), places, self.data.samples)
        self.outcomes: list[Outcome] = []

    def test_step(self, question: Question) -> None:
        self.outcomes.append(self._next_outcome())

    def on_test_epoch_end(self) -> None:
        self._log_figures("test", self.decoding_figures())

    def on_predict_start(self) -> None:
        places = self.data.places_to_predict()[: int(self.trainer.num_predict_batches[0])]
        self._begin_answering(self.data.prompts("predict"), places, samples=1)

    def predict_step(self, question: Question) -> Answer:
        return self._next_outcome().answers[0]

    def on_test_end(self) -> None:
        self._decoding.close()

    on_predict_end = on_test_end

    def decoding_figures(self) -> dict[str, float]:
        """Of the last `test` or `predict`."""
        return figures([self._decoding_sums])

    def _begin_answering(self, questions: Sequence[Question], places: Sequence[int], samples: int) -> None:
        self._decoding, self._decoding_sums, seed = ExitStack(), add_up([]), self.decoding_seed
        if is_sharded(self):
            self._decoding.enter_context(self.decodable())
        if self.data.replay:
            plain = self.sampler.plain()
            baseline = self.loop(plain, 1) if self.has_autoregressive_mode and self.sampler != plain else None
            replaying = Replaying(self.loop(self.sampler, 1), baseline, seed=seed)
            self._coming = replaying.answer([questions[place] for place in places])
        else:
            rows = min(self.data.batch_size, samples * math.ceil(len(places) / self.trainer.world_size))
            self._coming = answer(self.loop(self.sampler, rows), questions, places, seed=seed, samples=samples)

    def _next_outcome(self) -> Outcome:
        outcome = next(self._coming)
        self._decoding_sums = add_up([self._decoding_sums, outcome.sums])
        return outcome

    def _log_figures(self, stage: str, values: dict[str, float]) -> None:
        named = {f"{stage}/{name}": value for name, value in values.items()}
        # The ranks already agree. Lightning's own logging would be one step behind that of training.
        self.log_dict(named, logger=False, sync_dist=True, reduce_fx="max")
        if not self.trainer.sanity_checking:
            for logger in self.loggers:
                logger.log_metrics(named, step=self.global_step)
