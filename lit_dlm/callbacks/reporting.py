"""Scalars for every logger, and figures for TensorBoard."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger


def boards(trainer: Trainer) -> list[TensorBoardLogger]:
    """None but on rank 0."""
    return [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger) and trainer.is_global_zero]


def log_scalars(trainer: Trainer, scalars: Mapping[str, float]) -> None:
    trainer.callback_metrics.update({tag: torch.tensor(value) for tag, value in scalars.items()})
    for logger in trainer.loggers:
        logger.log_metrics(dict(scalars), step=trainer.global_step)


def log_figure(trainer: Trainer, tag: str, panels: int, draw: Callable[..., object]) -> None:
    """`draw` gets the axes of each panel."""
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
    axes.plot(list(values), list(values.values()), marker="o", markersize=4, label=name, clip_on=False)
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.update_datalim([(min(values, default=0), 0)])
    axes.autoscale_view()
    axes.xaxis.get_major_locator().set_params(integer=True)
