"""Scalars for every logger, and figures for TensorBoard."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lit_dlm import ranks
from lit_dlm.callbacks.overrides import label
from lit_dlm.escaping import for_markdown
from lit_dlm.evaluation.metrics import Fraction, add_up


def boards(trainer: Trainer) -> list[TensorBoardLogger]:
    """The TensorBoard loggers on rank 0, and none on other ranks."""
    return [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger) and trainer.is_global_zero]


def mean_over_ranks(parts: Iterable[Mapping[str, Fraction]]) -> dict[str, float]:
    """Σ numerators / Σ denominators for each name, over the parts of all ranks, which call this together.

    A name whose denominators are all 0 is left out.
    """
    sums = add_up(ranks.gather(add_up(parts)))
    return {name: total / count for name, (total, count) in sums.items() if count}


def log_scalars(trainer: Trainer, scalars: Mapping[str, float]) -> None:
    """Log numbers by tag at the current step, to every logger and to `trainer.callback_metrics`."""
    trainer.callback_metrics.update({tag: torch.tensor(value) for tag, value in scalars.items()})
    for logger in trainer.loggers:
        logger.log_metrics(dict(scalars), step=trainer.global_step)


def log_text(trainer: Trainer, tag: str, value: object) -> None:
    """Show a value on TensorBoard's text page at the current step. Markdown in it is not rendered."""
    for board in boards(trainer):
        board.experiment.add_text(tag, for_markdown(label(value)), trainer.global_step)


def log_figure(trainer: Trainer, tag: str, panels: int, draw: Callable[..., object]) -> None:
    """Log an image to TensorBoard. `draw` gets matplotlib axes for each of the panels, and runs on rank 0 only."""
    if not boards(trainer):
        return
    # Slow to import. And not pyplot, which keeps every figure and may look for a display.
    from matplotlib import rc_context
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3, "axes.axisbelow": True}):
        figure = Figure(figsize=(1 + 4 * panels, 3.6), dpi=110, layout="constrained")
        canvas = FigureCanvasAgg(figure)
        draw(*figure.subplots(1, panels, squeeze=False)[0])
        figure.suptitle(f"Step {trainer.global_step:,}", fontsize="medium")
        canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[..., :3]
    for board in boards(trainer):
        board.experiment.add_image(tag, pixels, trainer.global_step, dataformats="HWC")


def plot_by_index(axes: Any, values: Mapping[int, float], xlabel: str, ylabel: str, name: str | None = None) -> None:
    """Plot values against whole numbers, such as layers or positions, on a y axis that includes 0."""
    axes.plot(list(values), list(values.values()), marker="o", markersize=4, label=name, clip_on=False)
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.update_datalim([(min(values, default=0), 0)])
    axes.autoscale_view()
    axes.xaxis.get_major_locator().set_params(integer=True)
