"""The stages of a drafter's training."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lit_dlm.errors import require
from lit_dlm.storage.settings import SAVED_IF_CHANGED

#: teacher: the teacher's own loss. warm_up: KL from the teacher. The others hold the drafter to the target.
Stage = Literal["teacher", "warm_up", "stable", "ce", "kl", "dspark"]
#: The weights of cross-entropy and of L1.
MIXTURES = {"stable": (0.1, 1.0), "dspark": (0.1, 0.9)}


class Milestones(NamedTuple):
    """What has happened stays so when a run goes on with more steps."""

    handed_over_at: int = -1  # the step at which the drafter took over from its teacher
    teacher_is_done: bool = False


@dataclass(frozen=True)
class Recipe(ABC):
    """Which loss trains what, and when."""

    def handover(self, steps: int) -> int:
        """The step at which the drafter itself begins to train."""
        return 0

    def loss_of(self, stage: str) -> str:
        """The name of the stage's loss."""
        return stage

    @abstractmethod
    def stage(self, step: int, steps: int) -> Stage:
        """The stage at this of the drafter's own steps."""


@dataclass(frozen=True)
class Distillation(Recipe):
    """The paper's three stages: a teacher with history, a warm-up on its distribution, and the stable loss.

    Args:
        teacher: The first stage's share of the steps.
        warm_up: The second's.
        stable: The third's.
        teacher_window: The positions of history that the teacher sees.
        start_from_teacher: The drafter starts from all of the teacher's weights, and not only from its head.
        teacher_loss: `ce` as in the paper, or `stable` as in its authors' code.
    """

    teacher: float = 8
    warm_up: float = 2
    stable: float = 6
    teacher_window: int = 512
    start_from_teacher: bool = True
    teacher_loss: Literal["ce", "stable"] = field(default="ce", metadata=SAVED_IF_CHANGED)

    def __post_init__(self) -> None:
        require(self.teacher > 0 and self.warm_up >= 0 and self.stable >= 0, "The stages' shares must be positive.")
        require(
            self.warm_up + self.stable > 0, "recipe.warm_up and recipe.stable are both 0: the drafter would not train."
        )
        require(self.teacher_window >= 1, f"recipe.teacher_window must be at least 1, not {self.teacher_window}.")
        require(
            self.teacher_loss in ("ce", "stable"), f"recipe.teacher_loss must be ce or stable, not {self.teacher_loss}."
        )

    def loss_of(self, stage: str) -> str:
        return self.teacher_loss if stage == "teacher" else stage

    def handover(self, steps: int) -> int:
        return int(steps * self.teacher / (self.teacher + self.warm_up + self.stable))

    def stage(self, step: int, steps: int) -> Stage:
        return "warm_up" if step < int(steps * self.warm_up / (self.warm_up + self.stable)) else "stable"


@dataclass(frozen=True)
class SingleStage(Recipe):
    """No teacher: one loss against the target.

    Args:
        loss: `ce` on its argmax, `kl` from its distribution, `stable` (0.1 CE + L1) or `dspark` (0.1 CE + 0.9 L1).
    """

    loss: Literal["ce", "kl", "stable", "dspark"] = "ce"

    def __post_init__(self) -> None:
        require(self.loss in ("ce", "kl", *MIXTURES), f"recipe.loss must be ce, kl, stable or dspark, not {self.loss}.")

    def stage(self, step: int, steps: int) -> Stage:
        return self.loss
