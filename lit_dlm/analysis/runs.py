"""What a run logged."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_dlm.analysis.figures import new_figure
from lit_dlm.errors import require
from lit_dlm.storage.formats import LOG_FOLDER


def read_run(folder: str | Path) -> pd.DataFrame:
    """A row for each logged step, and a column for each scalar."""
    logs = Path(folder) / LOG_FOLDER
    require(logs.is_dir(), f"{folder} is not a run folder: it has no {LOG_FOLDER}/.")
    events = EventAccumulator(str(logs), size_guidance={"scalars": 0}).Reload()
    curves = {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
    return pd.DataFrame(curves).sort_index().rename_axis("step")


def plot_curves(runs: Mapping[str, str | Path], *tags: str) -> Figure:
    """A panel for each scalar, with a line for each of the named runs that logged it."""
    tables = {name: read_run(folder) for name, folder in runs.items()}
    figure, panels = new_figure(1, len(tags))
    for panel, tag in zip(panels[0], tags, strict=True):
        require(any(tag in table for table in tables.values()), f"None of the runs has logged {tag}.")
        for colour, (name, table) in enumerate(tables.items()):
            if tag in table:
                curve = table[tag].dropna()
                panel.plot(curve, label=name, color=f"C{colour}", marker="o" if len(curve) < 20 else None)
        panel.set(xlabel="step", title=tag)
        panel.legend(frameon=False)
    return figure
