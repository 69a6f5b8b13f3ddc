"""How a token's place in its block or draft bears on it."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, Protocol, cast, runtime_checkable

from lightning import Trainer

from lit_dlm.callbacks.problems import Problems
from lit_dlm.callbacks.reporting import log_figure, log_scalars, mean_over_ranks, plot_by_index
from lit_dlm.callbacks.study import Study
from lit_dlm.data.batching.batch import Batch
from lit_dlm.data.module import DataModule
from lit_dlm.errors import require
from lit_dlm.evaluation.metrics import Fraction
from lit_dlm.methods.base import Method
from lit_dlm.training.distributed.sharding import own_class

ACCEPTED_AT = "drafter/accepted_at_"


@runtime_checkable
class HasLossesByPosition(Protocol):
    def losses_by_position(self, batch: Batch) -> Mapping[int, Fraction]:
        """For each position in the block, from 0: the sum of its tokens' losses, and their number."""


@runtime_checkable
class CountsStepsByPosition(Protocol):
    def steps_by_position(self) -> Mapping[int, Fraction]:
        """For each position in the block, from 0: the sum of the steps that filled its tokens in, and their number."""


class _ByPosition(Study):
    group: str

    def __init__(self, problems: int = 64, batch_size: int = 16) -> None:
        """
        Args:
            problems: How many validation problems to answer.
            batch_size: How many a rank decodes at once.
        """
        self._problems = Problems(problems, batch_size)

    def claims(self) -> list[str]:
        return [f"the tags {self.group}/"]

    def prepare(self, module: Method, data: DataModule) -> None:
        self._problems.load(module, data)

    def _log(self, trainer: Trainer, name: str, values: Mapping[int, float]) -> None:
        log_scalars(trainer, {f"{self.group}/{name}/position={position}": value for position, value in values.items()})


class BlockPositions(_ByPosition):
    """By position in the block: the validation loss, and the step of decoding at which it is filled in."""

    group = "block_position"

    def check(self, module: Method) -> None:
        require(isinstance(module, HasLossesByPosition), f"{own_class(module).__name__} has no masked blocks.")
        stepper = module.stepper(module.sampler)
        require(isinstance(stepper, CountsStepsByPosition), f"{type(stepper).__name__} has no `steps_by_position`.")
        cast(CountsStepsByPosition, stepper).steps_by_position()  # which may refuse its settings

    def measure(self, trainer: Trainer, module: Method) -> None:
        assert isinstance(module, HasLossesByPosition)
        batches = islice(module.data.val_dataloader(), int(trainer.num_val_batches[0]))
        with module.decodable():
            losses = _means(module.losses_by_position(batch) for batch in batches)
            stepper = self._problems.answer(module).stepper
        assert isinstance(stepper, CountsStepsByPosition)
        steps = _means([stepper.steps_by_position()])
        self._log(trainer, "loss", losses)
        self._log(trainer, "acceptance_step", steps)

        def draw(left: Any, right: Any) -> None:
            plot_by_index(left, losses, "position in the block", "loss (nats)")
            plot_by_index(right, steps, "position in the block", "mean acceptance step")

        log_figure(trainer, f"{self.group}/figure", 2, draw)


class DraftPositions(_ByPosition):
    """By position in the draft: the share of rounds in which its token was accepted."""

    group = "draft_position"

    def check(self, module: Method) -> None:
        require(
            module.stepper(module.sampler).counts_drafts,
            f"It needs a drafter's sampler, not a {type(module.sampler).__name__}.",
        )

    def measure(self, trainer: Trainer, module: Method) -> None:
        with module.decodable():
            found = self._problems.answer(module).figures
        accepted = {int(name.removeprefix(ACCEPTED_AT)): found[name] for name in found if name.startswith(ACCEPTED_AT)}
        if not accepted:  # every answer ended with its first token
            return
        self._log(trainer, "accepted", accepted)
        log_scalars(trainer, {f"{self.group}/tau": found["drafter/tau"]})

        def draw(axes: Any) -> None:
            plot_by_index(axes, accepted, f"position in the draft (τ = {found['drafter/tau']:.2f})", "accepted")
            axes.set_ylim(0, 1)

        log_figure(trainer, f"{self.group}/figure", 1, draw)


def _means(parts: Iterable[Mapping[int, Fraction]]) -> dict[int, float]:
    """Over all ranks, by position from 1. One that no token has had is left out."""
    means = mean_over_ranks({str(index + 1): fraction for index, fraction in part.items()} for part in parts)
    return dict(sorted((int(position), mean) for position, mean in means.items()))
