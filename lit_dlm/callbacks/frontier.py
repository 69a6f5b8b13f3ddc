"""Accuracy against tokens per forward."""

from typing import Any

from lightning import Trainer

from lit_dlm.callbacks.problems import Grid, Problems
from lit_dlm.callbacks.reporting import log_figure, log_scalars
from lit_dlm.callbacks.study import Study
from lit_dlm.data.module import DataModule
from lit_dlm.errors import require
from lit_dlm.methods.base import Method


class Frontier(Study):
    """Accuracy against tokens per forward at each validation, over thresholds, step counts or other settings."""

    def __init__(self, decode: dict[str, list[Any]] | None = None, problems: int = 64, batch_size: int = 16) -> None:
        """
        Args:
            decode: The values of sampler settings. By default a range of the sampler's threshold or steps.
            problems: How many validation problems each combination answers.
            batch_size: How many a rank decodes at once.
        """
        self.decode = decode
        self._problems = Problems(problems, batch_size)

    def claims(self) -> list[str]:
        return [f"the grid frontier/{self._grid.name}"]

    def prepare(self, module: Method, data: DataModule) -> None:
        self._grid = Grid(self.decode or module.sampler.trade_off())
        require(
            self._grid.points,
            f"A {type(module.sampler).__name__} has no threshold or steps to vary: name a setting of it in decode.",
        )
        self._problems.load(module, data)
        require(self._problems.are_graded, "Accuracy needs validation data with answers: give it with --data.val.")

    def check(self, module: Method) -> None:
        self._grid.check(module)

    def measure(self, trainer: Trainer, module: Method) -> None:
        grid = self._grid
        results = grid.measure(module, self._problems)
        log_scalars(trainer, grid.scalars("frontier", results))

        def draw(axes: Any) -> None:
            for others, line in grid.lines(results).items():
                points = [(result["tpf"], result["accuracy"]) for result in line.values()]
                axes.plot(*zip(*points, strict=True), marker="o", label=others)
                for index, point in enumerate(dict.fromkeys(points)):
                    text = ", ".join(value for value, own in zip(line, points, strict=True) if own == point)
                    offset = (-8, -13 if index % 2 else 6)  # neighbours often lie close together
                    axes.annotate(text, point, xytext=offset, textcoords="offset points", fontsize="small")
            axes.set(xlabel=f"tokens per forward, by {grid.keys[-1]}", ylabel="accuracy", ylim=(-0.1, 1.1))
            axes.margins(x=0.1)
            if len(grid.keys) > 1:
                axes.legend(fontsize="small")

        log_figure(trainer, f"frontier/{grid.name}", 1, draw)
