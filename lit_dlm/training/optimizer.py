"""AdamW, with a linear warm-up and a cosine decay."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lit_dlm.errors import require


@dataclass(frozen=True)
class AdamW:
    """AdamW, with a linear warm-up and a cosine decay over the run's steps.

    Args:
        learning_rate: The rate at the end of the warm-up.
        min_lr_ratio: The rate at the last step, as a share of `learning_rate`.
        warmup_ratio: The share of the steps that warm up.
        weight_decay: On matrices only, not on norms and biases.
        betas: Adam's decay rates.
    """

    learning_rate: float = 1e-5
    min_lr_ratio: float = 0.3
    warmup_ratio: float = 0.01
    weight_decay: float = 0.1
    betas: tuple[float, float] = (0.9, 0.95)

    def __post_init__(self) -> None:
        object.__setattr__(self, "betas", tuple(self.betas))
        require(0 < self.learning_rate < math.inf, f"learning_rate must be positive, not {self.learning_rate}.")
        require(0 <= self.min_lr_ratio <= 1, f"min_lr_ratio must be between 0 and 1, not {self.min_lr_ratio}.")
        require(0 <= self.warmup_ratio <= 1, f"warmup_ratio must be between 0 and 1, not {self.warmup_ratio}.")
        require(self.weight_decay >= 0, f"weight_decay must be 0 or more, not {self.weight_decay}.")
        require(all(0 <= beta < 1 for beta in self.betas), f"betas must be in [0, 1), not {self.betas}.")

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
            {"name": name, "params": members, "peak_lr": peak, "weight_decay": weight_decay}
            for members, weight_decay in ((matrices, self.weight_decay * decay), (vectors, 0.0))
            if members
        ]

    def build(self, groups: list[dict[str, Any]], *, fused: bool) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, lr=self.learning_rate, betas=self.betas, fused=fused)

    def set_rates(self, optimizer: torch.optim.Optimizer, step: int, steps: int) -> None:
        """The rates are a function of the step, so there is no scheduler state to resume."""
        warmup = math.ceil(self.warmup_ratio * steps)
        if step < warmup:
            factor = (step + 1) / warmup
        else:
            cosine = (1 + math.cos(math.pi * (step - warmup) / max(1, steps - 1 - warmup))) / 2
            factor = self.min_lr_ratio + (1 - self.min_lr_ratio) * cosine
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
