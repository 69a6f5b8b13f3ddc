"""Showing how a sweep's arms differ from their baseline."""

import math
from collections.abc import Mapping
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from lit_dlm.analysis.figures import new_figure, short_name

TEXT_COLUMNS = ("measure", "verdict", "changed")


def describe(row: Mapping[Any, Any]) -> list[str]:
    """The baseline's value, the difference with its interval, what that is over, and the verdict."""
    scale = (row["high"] - row["low"]) / 2 if row["high"] > row["low"] else abs(row["difference"])
    decimals = min(6, max(0, 1 - math.floor(math.log10(scale)))) if 0 < scale < math.inf else 3
    difference, low, high = (f"{row[name]:+.{decimals}f}" for name in ("difference", "low", "high"))
    interval = "" if math.isnan(row["low"]) else f" ({low}, {high})"
    over = f"{row['seeds']} × {row['questions']}" if row["questions"] else f"{row['seeds']}, seeds only"
    return [f"{row['baseline']:.{decimals}f}", difference + interval, over, row["verdict"] + _remedy(row)]


def _remedy(row: Mapping[Any, Any]) -> str:
    if row["verdict"] != "cannot tell":
        return " (one model)" * (row["seeds"] == 1)
    if not math.isfinite(row["difference"]):
        return ": the measure is not finite"
    if math.isnan(row["low"]):
        return ": needs 2 seeds or more"
    if row["low"] == row["high"]:
        return ": no difference at all"
    if math.isfinite(row["seeds_needed"]):
        return f": needs about {row['seeds_needed']:.0f} seeds"
    return ": needs more questions" if row["seeds"] == 1 else ": too small for more seeds alone"


@matplotlib.rc_context({"text.parse_math": False})
def draw_differences(differences: pd.DataFrame, title: str) -> Figure:
    """A panel for each measure, with each arm's difference and its interval."""
    measures = list(differences.groupby("measure", sort=False))
    order = list(dict.fromkeys(differences.index))
    figure, panels = new_figure(1, len(measures), width=3.6, sharey=True)
    figure.set_size_inches(3.6 * len(measures) + 2.5, 1.6 + 0.35 * len(order))
    for panel, (measure, rows) in zip(panels[0], measures, strict=True):
        for labels, row in rows.iterrows():
            place, colour = order.index(labels), "grey" if row["verdict"] == "cannot tell" else "C0"
            panel.plot([row["low"], row["high"]], [place, place], color=colour)
            panel.plot(row["difference"], place, "o", color=colour)
        panel.axvline(0, color="black", linewidth=0.8)
        panel.locator_params(axis="x", nbins=5)
        panel.set_xlabel(f"difference in {measure}")
    panels[0, 0].set_yticks(range(len(order)), [", ".join(labels) for labels in order])
    panels[0, 0].set(
        ylim=(len(order) - 0.5, -0.5), ylabel=",\n".join(map(short_name, map(str, differences.index.names)))
    )
    figure.suptitle(title)
    return figure
