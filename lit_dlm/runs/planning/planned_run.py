"""What a config's `trainer` and `data` sections come to, on GPUs that need not be here."""

import math
from typing import Any

import torch
from jsonargparse import Namespace

from lit_dlm.data.module import DataModule
from lit_dlm.errors import UserError, require
from lit_dlm.storage.settings import import_class
from lit_dlm.training.distributed.fsdp import FSDP

PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}


class PlannedRun:
    def __init__(self, trainer: Namespace, data: DataModule, examples: int | None) -> None:
        for key in ("num_nodes", "accumulate_grad_batches"):
            require(trainer[key] >= 1, f"trainer.{key} must be at least 1, not {trainer[key]}.")
        require(0 not in (trainer.max_steps, trainer.max_epochs), "trainer.max_steps and max_epochs must be 1 or more.")
        self.data, self.batch_size, self.examples = data, data.batch_size, examples
        self.max_steps: int | None = trainer.max_steps if trainer.max_steps > 0 else None
        self.epochs: int = max(0, trainer.max_epochs or 0)  # 0 for no limit
        require(
            self.max_steps or self.epochs or data.token_budget,
            "Set data.token_budget, trainer.max_steps or trainer.max_epochs: the run has no end.",
        )
        devices = _devices(trainer.devices)
        self.ranks: int = devices * trainer.num_nodes
        self.shard_size = size = _shard_size(trainer.strategy, devices)  # None without FSDP
        require(not self.ranks % (size or 1), f"shard_size {size} does not divide the {self.ranks} ranks.")
        self.device_type: str = trainer.accelerator if trainer.accelerator in ("cpu", "mps") else "cuda"
        self.precision = _precision(trainer, self.device_type)
        self.accumulation: int = trainer.accumulate_grad_batches
        self.ranks_per_sequence = alike = trainer.strategy.get("init_args.ranks_per_sequence", 1) if size else 1
        require(
            alike >= 1 and not self.ranks % alike, f"ranks_per_sequence {alike} does not divide the {self.ranks} ranks."
        )
        self.examples_per_pass = math.ceil(self.batch_size * alike / (self.ranks * self.accumulation))

    def steps(self, length: int) -> int | None:
        """The lowest limit, for examples of this length. None if only the size of the data can tell."""
        limits = [
            self.max_steps,
            self.data.token_budget and max(1, round(self.data.token_budget / (self.batch_size * length))),
            math.ceil(self.epochs * (self.examples or 0) / self.batch_size),
        ]
        return min((limit for limit in limits if limit), default=None)


def _devices(devices: list[int] | str | int) -> int:
    """On one node. Left to Lightning, they are this machine's GPUs, or one."""
    if str(devices) in ("auto", "-1"):
        return max(1, torch.cuda.device_count())
    if isinstance(devices, str) and "," in devices:
        return len([index for index in devices.split(",") if index.strip()])
    count = len(devices) if isinstance(devices, list) else int(devices) if str(devices).isdigit() else 0
    require(count, f"trainer.devices must be auto, a count or a list of indices, not {devices}.")
    return count


def _shard_size(strategy: Any, devices: int) -> int | None:
    name = strategy if isinstance(strategy, str) else strategy.class_path
    if not isinstance(strategy, str) and issubclass(import_class(name, trust_classes=True), FSDP):
        size = strategy.get("init_args.shard_size")
        require(size is None or size >= 1, f"shard_size must be at least 1, not {size}.")
        return size or devices
    if name == "auto" or name.startswith("ddp") or name.endswith(".DDPStrategy"):
        return None
    raise UserError(f"plan knows DDP and lit_dlm.FSDP (configs/trainer/fsdp.yaml), but not trainer.strategy {name}.")


def _precision(trainer: Namespace, device_type: str) -> str:
    if trainer.precision is None:
        return "bf16-mixed" if device_type == "cuda" else "32-true"
    precision = PRECISIONS.get(str(trainer.precision), str(trainer.precision))
    require(
        precision in PRECISIONS.values(),
        f"trainer.precision {precision} does not keep the weights in fp32: use 32-true or bf16-mixed.",
    )
    return precision
