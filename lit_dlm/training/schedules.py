"""How the learning rate falls after its warm-up."""

import inspect
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import lr_scheduler

from lit_dlm.errors import UserError, require


@dataclass(frozen=True)
class Schedule:
    """Cosine, WarmupStableDecay or TorchSchedule."""

    def height(self, step: int, steps: int) -> float:
        """From 1 at the peak rate to 0 at the lowest, at this one of the steps that follow the warm-up.

        It is a function of the step, so there is no state to resume.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Cosine(Schedule):
    """Half a cosine, from the end of the warm-up to the last step."""

    def height(self, step: int, steps: int) -> float:
        return (1 + math.cos(math.pi * step / max(1, steps - 1))) / 2


@dataclass(frozen=True)
class WarmupStableDecay(Schedule):
    """Stays at the peak rate, then falls in a straight line.

    Args:
        decay_ratio: The share of the steps after the warm-up that fall. With 0 the rate stays constant.
    """

    decay_ratio: float = 0.2

    def __post_init__(self) -> None:
        require(0 <= self.decay_ratio <= 1, f"decay_ratio must be between 0 and 1, not {self.decay_ratio}.")

    def height(self, step: int, steps: int) -> float:
        falling = math.ceil(self.decay_ratio * steps)
        return min(1.0, (steps - 1 - step) / falling) if falling else 1.0


@dataclass(frozen=True)
class TorchSchedule(Schedule):
    """Any of `torch.optim.lr_scheduler`, in place of the optimiser's `warmup_ratio` and `min_lr_ratio` too.

    Args:
        name: Such as OneCycleLR. It counts optimiser steps; ReduceLROnPlateau counts validations.
        options: Its arguments. By default the run's length stands for `T_max`, `total_steps` and `total_iters`,
            and the optimiser's rates for `max_lr`.
        monitor: The validation measure that ReduceLROnPlateau watches, such as val/loss.
    """

    name: str = "CosineAnnealingLR"
    options: dict[str, Any] = field(default_factory=dict)
    monitor: str | None = None

    def __post_init__(self) -> None:
        require(
            (self.name == "ReduceLROnPlateau") == (self.monitor is not None),
            "ReduceLROnPlateau needs a `monitor`, such as val/loss, and no other schedule takes one.",
        )
        self.scheduler(torch.optim.SGD([torch.zeros(1, device="cpu")], momentum=0.9), steps=100)

    def scheduler(self, optimizer: torch.optim.Optimizer, steps: int) -> dict[str, Any]:
        """As `configure_optimizers` describes one to Lightning."""
        kind = class_named(self.name, lr_scheduler, lr_scheduler.LRScheduler)
        known = {
            **dict.fromkeys(("T_max", "total_steps", "total_iters"), steps),
            "max_lr": [group["lr"] for group in optimizer.param_groups],
            "cycle_momentum": False,  # which would replace the optimiser's own settings
        }
        defaults = {key: value for key, value in known.items() if key in inspect.signature(kind).parameters}
        try:
            scheduler = kind(optimizer, **defaults | self.options)
        except (TypeError, ValueError) as error:
            raise UserError(f"The schedule {self.name} refuses its options: {error}") from error
        return {"scheduler": scheduler, **({"monitor": self.monitor} if self.monitor else {"interval": "step"})}


def class_named(name: str, module: Any, base: type) -> Any:
    found = {key: kind for key, kind in vars(module).items() if isinstance(kind, type) and issubclass(kind, base)}
    choices = sorted(key for key, kind in found.items() if kind is not base and not key.startswith("_"))
    require(name in choices, f"{module.__name__} has no {name!r}: choose from {', '.join(choices)}.")
    return found[name]
