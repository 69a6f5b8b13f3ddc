"""Setting or scheduling one of a method's settings, and decoding a grid at validation."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from lightning import Trainer

from lit_dlm.callbacks.overrides import change_setting, check_changeable
from lit_dlm.callbacks.problems import Grid, Problems
from lit_dlm.callbacks.reporting import log_figure, log_scalars, log_text
from lit_dlm.callbacks.study import Study
from lit_dlm.data.module import DataModule
from lit_dlm.errors import require
from lit_dlm.methods.base import Method
from lit_dlm.storage.settings import to_json
from lit_dlm.training.lightning_internals import step_is_complete

log = logging.getLogger(__name__)


class Ablation(Study):
    """Sets or schedules a setting of the model in `fit`, and decodes a grid of sampler settings at validation."""

    def __init__(
        self,
        setting: str,
        value: Any = None,
        schedule: dict[int, Any] | None = None,
        interpolate: bool = False,
        decode: dict[str, list[Any]] | None = None,
        problems: int = 64,
        batch_size: int = 16,
    ) -> None:
        """
        Args:
            setting: Its name below `model`, such as `masking.half_life`.
            value: For the whole run.
            schedule: From how many finished steps on each value holds, such as `{0: 4, 500: 8}`.
            interpolate: Go from each value of the schedule to the next in a straight line.
            decode: The values of sampler settings, all of whose combinations answer the validation problems.
            problems: How many of those.
            batch_size: How many a rank decodes at once.
        """
        name = f"The ablation of {setting}"
        require(value is None or schedule is None, f"{name} has both a value and a schedule: keep one.")
        require(value is not None or schedule is not None or decode, f"{name} needs a value, a schedule or decode.")
        require(schedule is None or min(schedule, default=None) == 0, f"{name} needs a schedule that starts at step 0.")
        self.setting, self.interpolate = setting, interpolate
        self.schedule = dict(sorted((schedule or {}).items())) if value is None else {0: value}
        require(None not in self.schedule.values(), f"{name} has a step without a value.")
        self._is_numeric = all(isinstance(item, int | float) for item in self.schedule.values())
        require(
            not interpolate or (len(self.schedule) > 1 and self._is_numeric),
            f"{name} can interpolate only a schedule of two or more numbers.",
        )
        self._grid, self._problems = Grid(decode or {}), Problems(problems, batch_size)

    def value_at(self, step: int) -> Any:
        """For the step that follows this many finished ones. A subclass may compute it, from the step alone."""
        steps = self.turning_points
        index = bisect_right(steps, step) - 1
        value = self.schedule[steps[index]]
        if not self.interpolate:
            return value
        if index + 1 == len(steps):
            return float(value)
        start, stop = steps[index : index + 2]
        return value + (self.schedule[stop] - value) * (step - start) / (stop - start)

    def experiment(self) -> dict[str, Any]:
        """What it changes about training. The grid is no part of that."""
        described = {"schedule": to_json(self.schedule), "interpolate": self.interpolate}
        return {f"ablation of {self.setting}": described} if self.schedule else {}

    @property
    def turning_points(self) -> Sequence[int]:
        return list(self.schedule)

    def claims(self) -> list[str]:
        return [self.setting, *([f"the grid decode/{self._grid.name}"] if self._grid.points else [])]

    def prepare(self, module: Method, data: DataModule) -> None:
        check_changeable(module, self.setting)
        if self._grid.points:
            self._problems.load(module, data)

    def apply(self, module: Method, step: int) -> None:
        if self.schedule:
            change_setting(module, self.setting, self.value_at(step))

    def check(self, module: Method) -> None:
        if not module.decoding_obstacle():
            module.stepper(module.sampler)  # the model that is saved has to decode
        self._grid.check(module)

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        super().setup(trainer, module, stage)
        if stage == "fit":
            self.apply(module, 0)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._apply_last(trainer, module)
        if late := [step for step in self.schedule if step >= trainer.max_steps + self.interpolate]:
            log.warning(f"The run has {trainer.max_steps:,} steps, so {self.setting} never reaches step {late[0]:,}.")

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self.schedule and (self.interpolate or self._jumps_at(trainer.global_step)):
            self.apply(module, trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not (self.schedule and step_is_complete(trainer)):
            return
        step, interval = trainer.global_step, trainer.log_every_n_steps  # type: ignore[attr-defined]
        tag, value, is_new = f"ablation/{self.setting}", self.value_at(step - 1), self._jumps_at(step - 1)
        if not self._is_numeric:
            if is_new:
                log_text(trainer, tag, value)
        # On both sides of a change, so that the curve shows a jump and no ramp.
        elif is_new or step == trainer.max_steps or self._jumps_at(step) or (interval and step % interval == 0):
            log_scalars(trainer, {tag: float(value)})

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        # A run that resumes at its last step does not start training, but does save its model.
        self._apply_last(trainer, module)

    def _jumps_at(self, step: int) -> bool:
        """A subclass's `value_at` may also change between the steps of the schedule."""
        return step in self.schedule or (not self.interpolate and self.value_at(step) != self.value_at(step - 1))

    def _apply_last(self, trainer: Trainer, module: Method) -> None:
        """Between steps, the module has the value that its weights were last trained with."""
        self.apply(module, max(0, trainer.global_step - 1))

    def measure(self, trainer: Trainer, module: Method) -> None:
        if not self._grid.points:
            return
        results = self._grid.measure(module, self._problems)
        log_scalars(trainer, self._grid.scalars("decode", results))
        shown = [name for name in ("accuracy", "tpf", "tau") if all(name in result for result in results)]

        def draw(*panels: Any) -> None:
            for axes, name in zip(panels, shown, strict=True):
                for others, line in self._grid.lines(results).items():
                    axes.plot(list(line), [result[name] for result in line.values()], marker="o", label=others)
                axes.set(xlabel=f"sampler.{self._grid.keys[-1]}", ylabel=name)
                axes.set_ylim((-0.03, 1.03) if name == "accuracy" else (None, None))
            if len(self._grid.keys) > 1:
                panels[0].legend(fontsize="small")

        log_figure(trainer, f"decode/{self._grid.name}", len(shown), draw)


class _Named(Ablation):
    ablates: str
    decodes: str

    def __init__(
        self,
        value: Any = None,
        schedule: dict[int, Any] | None = None,
        interpolate: bool = False,
        decode: list[Any] | dict[str, list[Any]] | None = None,
        problems: int = 64,
        batch_size: int = 16,
    ) -> None:
        """
        Args:
            value: For the whole run.
            schedule: From how many finished steps on each value holds, such as `{0: 4, 500: 8}`.
            interpolate: Go from each value of the schedule to the next in a straight line.
            decode: Values of the sampler setting that goes with this ablation, or of any by their names.
            problems: How many validation problems each value answers.
            batch_size: How many a rank decodes at once.
        """
        grid = {self.decodes: decode} if isinstance(decode, list) else decode
        super().__init__(self.ablates, value, schedule, interpolate, grid, problems, batch_size)


class BlockSizeAblation(_Named):
    """The block size in training, against the sampler's `block_size`."""

    ablates, decodes = "block_size", "block_size"


class HalfLifeAblation(_Named):
    """λ, the tilt of the training masks, against the sampler's `threshold`."""

    ablates, decodes = "masking.half_life", "threshold"


class SUSRegAblation(_Named):
    """The weight of SUSReg, against the sampler's `steps`."""

    ablates, decodes = "susreg.weight", "steps"


class KVWindowAblation(_Named):
    """A drafter's window of history in training, against the sampler's `history`."""

    ablates, decodes = "history", "history"
