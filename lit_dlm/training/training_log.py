"""Losses, rates, gradient norm, throughput and MFU, by optimiser step."""

import time
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from lit_dlm.costs.architecture import Architecture
from lit_dlm.costs.gpus import gpu_of
from lit_dlm.data.batching.batch import Batch, Documents
from lit_dlm.training.lightning_internals import step_is_complete


class TrainingLog(Callback):
    """Logs every `trainer.log_every_n_steps` steps. Losses are of whole steps, averaged since the last entry."""

    _paused_at: float | None = None  # validation and checkpoints do not count against throughput

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._gpu = gpu_of(module.device)
        if self._gpu is not None:
            settings = {name: getattr(module, name) for name in module.setting_names()}
            backbone = Architecture.of(module.backbone.transformer.config)
            self._costs = module.costs(
                settings, backbone, module.stored_settings, trainer.precision, module.device.type
            )
        self._rates: dict[str, float] = {}
        self._restart(trainer)

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        self._paused_at = time.perf_counter()

    def on_train_batch_start(self, *_: Any) -> None:
        if self._paused_at is not None:
            self._since += time.perf_counter() - self._paused_at
            self._paused_at = None

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        # By the end of the batch a scheduler has set the next step's.
        self._rates = {
            f"learning_rate/{group.get('part', f'group_{index}')}": float(group["lr"])
            for index, group in enumerate(optimizer.param_groups)
        }

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Batch, _: int) -> None:
        if not outputs:  # a subclass's own `training_step` has skipped the batch
            return
        for name, term in (outputs.get("terms") or {"loss": outputs["loss"] / trainer.world_size}).items():
            self._sums[name] = self._sums.get(name, 0) + term.float()
        if not step_is_complete(trainer):
            return
        self._tokens += len(batch.whole.token_ids)
        step, interval = trainer.global_step, trainer.log_every_n_steps  # type: ignore[attr-defined]
        if step == trainer.max_steps or (interval and step % interval == 0):
            figures = self._figures(trainer, module)
            if self._gpu is not None:
                flops = figures["train/tokens_per_second"] * self._flops_per_token(trainer, batch.whole)
                figures["train/mfu"] = flops / (trainer.world_size * self._gpu.bf16_teraflops * 1e12)
            trainer.progress_bar_metrics["loss"] = figures["train/loss"]
            trainer.callback_metrics.update({name: torch.tensor(value) for name, value in figures.items()})
            for logger in trainer.loggers:
                logger.log_metrics(figures, step=step)
            self._restart(trainer)

    def _figures(self, trainer: Trainer, module: Any) -> dict[str, float]:
        sums = trainer.strategy.reduce(torch.stack(list(self._sums.values())), reduce_op="sum")
        means = (sums / (trainer.global_step - self._first_step)).tolist()
        return {
            **{f"train/{name}": mean for name, mean in zip(self._sums, means, strict=True)},
            **({} if module.gradient_norm is None else {"train/gradient_norm": float(module.gradient_norm)}),
            "train/tokens_per_second": self._tokens / (time.perf_counter() - self._since),
            "train/epoch": trainer.global_step * module.data.batch_size / module.data.train_examples,
            **self._rates,
        }

    def _flops_per_token(self, trainer: Trainer, documents: Documents) -> float:
        """The logged step stands for those before it: counting a step's work keeps the host from the next."""
        stage = self._costs.stage_at((trainer.global_step - 0.5) / trainer.max_steps)
        return self._costs.work(documents, stage).flops / len(documents.token_ids)

    def _restart(self, trainer: Trainer) -> None:
        self._sums: dict[str, Tensor] = {}
        self._tokens, self._first_step, self._since = 0, trainer.global_step, time.perf_counter()
        self._paused_at = None
