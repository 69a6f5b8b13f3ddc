"""How Lightning's four commands drive a method."""

import logging
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.plain import separate_layers
from lit_dlm.backbone.scaling.float8 import train_in_float8
from lit_dlm.backbone.scaling.layers import compiling_layers, training_layers
from lit_dlm.backbone.scaling.sequences import SequenceGroup, splitting_among
from lit_dlm.backbone.transfer import map_tensors, upload
from lit_dlm.data.batching.batch import Batch
from lit_dlm.data.module import DataModule
from lit_dlm.data.questions import Question
from lit_dlm.engine.engine import Engine
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.scheduling.schedulers import Schedulers
from lit_dlm.errors import UserError, first_line, require
from lit_dlm.evaluation.answering import answer
from lit_dlm.evaluation.metrics import Fraction, Ratios, add_up
from lit_dlm.evaluation.outcomes import Answer, Outcome, figures
from lit_dlm.evaluation.replay import Replaying
from lit_dlm.methods.exporting import Export
from lit_dlm.training.distributed.fsdp import FSDP
from lit_dlm.training.distributed.sharding import ShardPlan, is_sharded, shard, unsharded
from lit_dlm.training.gradients import GradientGate, spread_non_finite
from lit_dlm.training.lightning_internals import align_progress, data_source, has_trainer, is_finding_learning_rate
from lit_dlm.training.optimizer import Optimizer, name_groups_apart
from lit_dlm.training.schedules import TorchSchedule
from lit_dlm.training.steps import (
    check_trainer,
    count_in_steps,
    schedule_by_steps,
    step_on_plateau,
    validate_between_steps,
)
from lit_dlm.training.training_log import TrainingLog

log = logging.getLogger(__name__)

Result = TypeVar("Result")

NEEDS_DATA_MODULE = (
    "Pass datamodule=lit_dlm.DataModule(train=…, test=…, predict=…), which takes files, a Dataset or a list of rows: "
    "a DataLoader cannot tokenise, pack and share out examples as the method needs."
)


class TrainerHooks(LightningModule, ABC):
    backbone: Backbone
    optimizer: Optimizer
    sampler: Sampler
    torch_compile: bool
    float8: bool
    _schedulers: Schedulers
    _export_obstacle: str | None = None  # the last that `fit` has warned of
    _sequence_group: SequenceGroup | None = None
    gradient_norm: Tensor | None = None  # of the last step, before clipping
    #: Whether a plain `Sampler` decodes the model, one token at a time.
    has_autoregressive_mode = True
    #: Whether a batch's documents may branch off a shared history. If not, each turn of a replay is an example.
    reads_branches = False
    #: Whether its passes go through the backbone in `launch`, where several ranks can split their tokens.
    splits_sequences = True
    #: Beside `forward`, the methods for which a sharded model gathers its root.
    entry_points = ("measures", "derived_measures")

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """This share's part of the step's `loss`, and of any other terms to log: they add up over shares."""

    @abstractmethod
    def measures(self, batch: Batch) -> dict[str, Fraction]:
        """This share's numerators and denominators of the validation measures."""

    @classmethod
    @abstractmethod
    def setting_names(cls) -> list[str]: ...

    @abstractmethod
    def loop(self, sampler: Sampler, batch_size: int) -> Engine: ...

    @abstractmethod
    def as_export(self) -> Export: ...

    def launch(self, method: Callable[..., Result], *args: Any) -> Result:
        """Call the tensor work of a step on what the host has planned, which is moved to the device first.

        In training, the layers that it runs may be compiled, and its tokens split among ranks. The method should not
        read a tensor's value, or the host would wait for the device.
        """
        is_training = torch.is_grad_enabled()
        if is_training:
            self._schedulers.clear()  # a fused optimiser's step would go unnoticed
        args = map_tensors(partial(upload, device=self.backbone.device), args)
        compiles = self.torch_compile and is_training
        # The backbone sees to its own layers.
        others = set(self.shard_plan().layers) - set(separate_layers(self.backbone.transformer)) if compiles else ()
        group = self._sequence_group if self._sequence_group and self.backbone.is_sharded else None
        with compiling_layers(compiles), training_layers(others), splitting_among(group):
            return method(*args)

    def derived_measures(self, measures: dict[str, float]) -> dict[str, float]:
        """What else to log at the end of a validation."""
        return {}

    def prepare_for(self, data: DataModule) -> None:
        """Whatever has to be checked or made from the training data. It may be called more than once."""

    def schedule_position(self) -> tuple[int, int]:
        """The step and the length of the learning rate's schedule."""
        return self.steps_done, self.trainer.max_steps

    def parameter_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.groups("backbone", self.parameters())

    def hidden_matrices(self) -> set[nn.Parameter]:
        """Those inside the layers, as opposed to embeddings and heads."""
        transformer = self.backbone.transformer
        tables = [module for module in transformer.modules() if isinstance(module, nn.Embedding)]
        outer = set(nn.ModuleList([*tables, transformer.get_output_embeddings()]).parameters())
        layers = nn.ModuleList([transformer, *self.shard_plan().layers])
        return {weight for weight in layers.parameters() if weight.ndim == 2} - outer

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
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        require(data is not None, NEEDS_DATA_MODULE)
        return data

    @property
    def learning_rate(self) -> float:
        """The optimiser's, under the name that `Tuner.lr_find` sets."""
        if "learning_rate" in self.setting_names():  # a subclass's own argument
            return self._own_learning_rate
        return self.optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if "learning_rate" in self.setting_names():
            self._own_learning_rate = rate
            return
        self.optimizer = replace(self.optimizer, learning_rate=rate)
        peaks = {group["name"]: group["peak_lr"] for group in self.parameter_groups()}
        for optimizer in self.trainer.optimizers if has_trainer(self) else ():
            for group in optimizer.param_groups:
                if "peak_lr" in group:
                    group["peak_lr"] = peaks.get(group.get("part"), group["peak_lr"])

    @property
    def steps_done(self) -> int:
        """Of the run. `lr_find` compares its steps' losses, so they all count as the first."""
        return 0 if has_trainer(self) and is_finding_learning_rate(self.trainer) else self.global_step

    @property
    def progress(self) -> float:
        """The share of the run's steps that are done, and 0 outside a run."""
        return self.steps_done / self.trainer.max_steps if has_trainer(self) and self.trainer.max_steps > 0 else 0.0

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
        require(stage == "validate" or isinstance(data_source(self.trainer), DataModule), NEEDS_DATA_MODULE)
        if stage == "fit":
            self._schedulers.clear()
            self._begin_fit()  # so that `configure_optimizers` and the callbacks know the run's length
            self.prepare_for(self.data)
            if self.trainer.is_global_zero:
                self._warn_if_unexportable()

    def _warn_if_unexportable(self) -> None:
        try:
            self.as_export()
        except Exception as error:  # Not even a fault in it is a reason not to train.
            obstacle = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {first_line(error)}"
            if obstacle != self._export_obstacle:
                cause = " ".join(obstacle.split())  # A sweep passes on one line of a warning.
                log.warning(f"Training goes on, but a plain `export` will refuse the result. {cause}")
            self._export_obstacle = obstacle

    def configure_callbacks(self) -> Sequence[Callback] | Callback:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return [] if any(isinstance(callback, TrainingLog) for callback in callbacks) else [TrainingLog()]

    def configure_model(self) -> None:
        if not has_trainer(self) or self.trainer.state.fn not in ("fit", "validate") or is_sharded(self):
            return
        strategy, in_bf16 = self.trainer.strategy, self.trainer.precision == "bf16-mixed"
        frozen_dtype = torch.bfloat16 if in_bf16 and self.backbone.is_frozen else torch.float32
        if self.float8 and self.trainer.state.fn == "fit":
            train_in_float8(self._layers_to_train(), strategy.root_device)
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
        self.check_splitting(strategy.ranks_per_sequence, self.backbone.transformer.config.num_attention_heads)
        self._sequence_group = strategy.sequence_group
        shard(self, plan, strategy.device_mesh, prepare=set_precision, compute_dtype=dtype)

    def _layers_to_train(self) -> nn.ModuleList:
        """If only weights outside the layers train, all of them."""
        stack = getattr(self.backbone.transformer.base_model, "layers", ())
        layers = list(dict.fromkeys([*stack, *self.shard_plan().layers]))
        return nn.ModuleList([x for x in layers if any(weight.requires_grad for weight in x.parameters())] or layers)

    @classmethod
    def check_splitting(cls, ranks: int, heads: int) -> None:
        """Refuse to split a sequence among so many ranks, if it cannot be done."""
        require(
            ranks == 1 or cls.splits_sequences, f"{cls.__name__} cannot split a sequence: set ranks_per_sequence to 1."
        )
        require(not heads % ranks, f"ranks_per_sequence {ranks} does not divide the model's {heads} attention heads.")

    def configure_optimizers(self) -> Any:
        groups = self.optimizer.divide(self.parameter_groups(), self.hidden_matrices())
        # Under fp16 a fused step would unscale the gradients itself, after we have clipped them.
        optimizer = self.optimizer.build(groups, fused=self.trainer.precision != "16-mixed")
        if isinstance(schedule := self.optimizer.schedule, TorchSchedule):
            return {"optimizer": optimizer, "lr_scheduler": schedule.scheduler(optimizer, self.trainer.max_steps)}
        return optimizer

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if has_trainer(self) and "loops" in checkpoint:
            align_progress(checkpoint, self.trainer.accumulate_grad_batches)
        for state in checkpoint.get("optimizer_states", ()):
            name_groups_apart(state["param_groups"])

    def on_fit_start(self) -> None:
        self._begin_fit()
        schedule_by_steps(self.trainer, self.data)
        for optimizer in self.trainer.optimizers:
            name_groups_apart(optimizer.param_groups)

    def _begin_fit(self) -> None:
        check_trainer(self.trainer)
        count_in_steps(self.trainer, self.data)
        self._gate = GradientGate(
            self.trainer.max_steps, loss_is_scaled=self.trainer.precision == "16-mixed", report=self._log_skipped
        )
        self.train()

    def _log_skipped(self, step: int, in_a_row: int) -> None:
        for logger in self.loggers:
            logger.log_metrics({"train/skipped_in_a_row": in_a_row}, step=step)

    def on_train_start(self) -> None:
        self._set_rates()

    def _set_rates(self) -> None:
        """Also ahead of each step, for callbacks that read them when it starts."""
        if not self.trainer.lr_scheduler_configs and self.global_step < self.trainer.max_steps:
            self.optimizer.set_rates(self.trainer.optimizers[0], *self.schedule_position())

    def training_step(self, batch: Batch) -> dict[str, Any]:
        self._schedulers.clear()
        self._set_rates()
        terms = self(batch)
        if self._sequence_group is not None:  # each of its ranks has the whole of the group's loss
            terms = {name: term / self._sequence_group.size for name, term in terms.items()}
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
        trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if is_finding_learning_rate(self.trainer):
            self._gate.skipped_in_a_row = 0  # it raises the rate until training diverges
        in_order = (parameter for parameter in self.parameters() if parameter in trained)
        self.gradient_norm = self._gate(in_order, optimizer, step, gradient_clip_val, by_value)

    def on_train_batch_end(self, *_: Any) -> None:
        self._set_rates()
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
        in_fit = self.trainer.state.fn == "fit"
        # The ranks already agree. In `fit`, Lightning's own logging would be one step behind that of training.
        self.log_dict(named, logger=False if in_fit else None, sync_dist=True, reduce_fx="max")
        if in_fit and not self.trainer.sanity_checking:
            step_on_plateau(self.trainer, named)
            for logger in self.loggers:
                logger.log_metrics(named, step=self.global_step)
