"""The optimiser's settings: which rule, at which rates."""

import inspect
import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from lit_dlm.errors import UserError, require
from lit_dlm.storage.settings import SAVED_IF_CHANGED
from lit_dlm.training.muon import MuonWithAdamW
from lit_dlm.training.schedules import Cosine, Schedule, class_named


@dataclass(frozen=True)
class Optimizer:
    """An update rule, with a linear warm-up and a decay over the run's steps.

    Args:
        learning_rate: The rate at the end of the warm-up.
        min_lr_ratio: The rate at the last step, as a share of `learning_rate`.
        warmup_ratio: The share of the steps that warm up.
        weight_decay: On matrices only, not on norms and biases.
        schedule: Cosine, WarmupStableDecay or TorchSchedule.
    """

    learning_rate: float = 1e-5
    min_lr_ratio: float = 0.3
    warmup_ratio: float = 0.01
    weight_decay: float = 0.1
    schedule: Schedule = field(default=Cosine(), kw_only=True, metadata=SAVED_IF_CHANGED)

    def __post_init__(self) -> None:
        require(0 < self.learning_rate < math.inf, f"learning_rate must be positive, not {self.learning_rate}.")
        require(0 <= self.min_lr_ratio <= 1, f"min_lr_ratio must be between 0 and 1, not {self.min_lr_ratio}.")
        require(0 <= self.warmup_ratio <= 1, f"warmup_ratio must be between 0 and 1, not {self.warmup_ratio}.")
        require(self.weight_decay >= 0, f"weight_decay must be 0 or more, not {self.weight_decay}.")

    def groups(
        self,
        name: str,
        parameters: Iterable[nn.Parameter],
        *,
        learning_rate: float | None = None,
        decay: bool = True,
    ) -> list[dict[str, Any]]:
        """Parameter groups whose rate is logged as `name`."""
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        peak = self.learning_rate if learning_rate is None else learning_rate
        matrices = [parameter for parameter in trained if parameter.ndim > 1]
        vectors = [parameter for parameter in trained if parameter.ndim <= 1]
        return [
            {"name": name, "params": members, "lr": peak, "peak_lr": peak, "weight_decay": weight_decay}
            for members, weight_decay in ((matrices, self.weight_decay * decay), (vectors, 0.0))
            if members
        ]

    def divide(self, groups: list[dict[str, Any]], hidden: Collection[nn.Parameter]) -> list[dict[str, Any]]:
        """The groups as `build` takes them. `hidden` are the matrices inside the model's layers."""
        return groups

    def build(self, groups: list[dict[str, Any]], *, fused: bool) -> torch.optim.Optimizer:
        raise UserError("model.optimizer must be AdamW, Muon or TorchOptimizer.")

    def set_rates(self, optimizer: torch.optim.Optimizer, step: int, steps: int) -> None:
        """Of the groups that `groups` made."""
        warmup = math.ceil(self.warmup_ratio * steps)
        if step < warmup:
            factor = (step + 1) / warmup
        else:
            factor = self.min_lr_ratio + (1 - self.min_lr_ratio) * self.schedule.height(step - warmup, steps - warmup)
        for group in optimizer.param_groups:
            if "peak_lr" in group:
                group["lr"] = group["peak_lr"] * factor


@dataclass(frozen=True)
class AdamW(Optimizer):
    """AdamW, with a linear warm-up and by default a cosine decay.

    Args:
        betas: Adam's decay rates.
    """

    betas: tuple[float, float] = (0.9, 0.95)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "betas", tuple(self.betas))
        require(all(0 <= beta < 1 for beta in self.betas), f"betas must be in [0, 1), not {self.betas}.")

    def build(self, groups: list[dict[str, Any]], *, fused: bool) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, lr=self.learning_rate, betas=self.betas, fused=fused)


@dataclass(frozen=True)
class Muon(AdamW):
    """Muon for the matrices inside the layers, and AdamW for the rest. Rates that suit AdamW suit it too.

    Args:
        momentum: Muon's.
    """

    momentum: float = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.momentum < 1, f"momentum must be in [0, 1), not {self.momentum}.")

    def divide(self, groups: list[dict[str, Any]], hidden: Collection[nn.Parameter]) -> list[dict[str, Any]]:
        return [
            {**group, "params": members, "muon": muon}
            for group in groups
            for muon in (True, False)
            if (members := [parameter for parameter in group["params"] if (parameter in hidden) == muon])
        ]

    def build(self, groups: list[dict[str, Any]], *, fused: bool) -> torch.optim.Optimizer:
        return MuonWithAdamW(groups, momentum=self.momentum, betas=self.betas, fused=fused)


@dataclass(frozen=True)
class TorchOptimizer(Optimizer):
    """Any optimiser of `torch.optim`.

    Args:
        name: Such as SGD or Adafactor.
        options: Its other arguments, such as `{momentum: 0.9}`.
    """

    weight_decay: float = 0.0
    name: str = "SGD"
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.name != "Muon", "torch's Muon takes matrices only: set model.optimizer to lit_dlm.Muon.")
        require(not {"lr", "weight_decay"} & set(self.options), "Give learning_rate and weight_decay outside options.")
        trial = self.build([{"params": [torch.zeros(shape, device="cpu")]} for shape in ((2, 2), (2,))], fused=False)
        takes_decay = "weight_decay" in inspect.signature(type(trial)).parameters
        require(takes_decay or not self.weight_decay, f"{self.name} has no weight decay: set weight_decay to 0.")

    def build(self, groups: list[dict[str, Any]], *, fused: bool) -> torch.optim.Optimizer:
        kind = class_named(self.name, torch.optim, torch.optim.Optimizer)
        try:
            return kind(groups, lr=self.learning_rate, **self.options)
        except (TypeError, ValueError) as error:
            raise UserError(f"The optimiser {self.name} refuses its settings: {error}") from error


def name_groups_apart(groups: Iterable[dict[str, Any]]) -> None:
    """`LearningRateMonitor` refuses two groups of one name. What they share stays in `part`."""
    seen = Counter[str]()
    for group in groups:
        if "name" in group:
            part = group.setdefault("part", group["name"])
            seen[part] += 1
            group["name"] = part if seen[part] == 1 else f"{part}-{seen[part]}"
