"""Drawing a sweep's means and standard errors."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from string import digits
from typing import Any, Literal

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lit_dlm.analysis.labels import name_points
from lit_dlm.errors import require

MARKERS = "osD^vP*Xph"


@dataclass(frozen=True)
class Plot:
    """Each combination of the axes that are not named here is a line, a colour of bar, or a row of the heatmap.

    Args:
        x: An axis of the sweep or, for a frontier, a measure. By default the last axis.
        y: A measure. By default the sweep's first.
        kind: `lines`, `points`, `bars`, `heatmap`, or `profile`: a line for each setting through the measures that
            begin with `y` and end in a number, such as `pass@`.
        along: For a frontier, the axis that each line follows. By default the last.
        panels: An axis that gets a panel for each of its values.
        log_x: For a frontier.
    """

    x: str | None = None
    y: str | None = None
    kind: Literal["lines", "points", "bars", "heatmap", "profile"] = "lines"
    along: str | None = None
    panels: str | None = None
    log_x: bool = False

    def check(self, axes: Sequence[str], measures: Sequence[str]) -> None:
        frontiers = list(measures) if self.kind in ("lines", "points") else []
        numbered = list(dict.fromkeys(name.rstrip(digits) for name in measures if name[-1] in digits))
        allowed = {
            "kind": ["lines", "points", "bars", "heatmap", "profile"],
            "x": [*axes, *frontiers],
            "y": numbered if self.kind == "profile" else measures,
        }
        require(self.y or self.kind != "profile", "A profile needs figure.y, such as pass@.")
        for name, choices in {**allowed, "along": axes, "panels": axes}.items():
            value = getattr(self, name)
            require(value is None or value in choices, f"figure.{name} is {value!r}: choose from {', '.join(choices)}.")


def new_figure(rows: int, columns: int, *, width: float = 4.8, **options: Any) -> tuple[Figure, np.ndarray]:
    """Without pyplot, so that no window or global state is involved."""
    figure = _Shown(figsize=(width * columns + 1, 3.8 * rows), dpi=110, layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False, **options)
    for panel in panels.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        panel.set_axisbelow(True)
    return figure, panels


@matplotlib.rc_context({"text.parse_math": False})
def draw(summary: pd.DataFrame, axes: Mapping[str, Sequence[str]], plot: Plot, y: str, title: str) -> Figure:
    """`summary` has a column for each axis, and for each measure its mean and `<measure> se`."""
    x = plot.x or list(axes)[-1]
    along = x if x in axes else plot.along or list(axes)[-1]
    series = [axis for axis in axes if axis not in (along, plot.panels)]
    parts = list(_split(summary, [plot.panels] if plot.panels else []))
    figure, panels = new_figure(1, len(parts), width=4.2 if len(parts) > 1 else 6.4, sharey=True)
    for panel, (name, part) in zip(panels[0], parts, strict=True):
        lines = list(_split(part, series))
        if plot.kind == "heatmap":
            _heatmap(panel, lines, x, axes[x], y, (summary[y].min(), summary[y].max()))
        elif plot.kind == "bars":
            _bars(panel, lines, x, axes[x], y)
        else:
            _lines(panel, lines, x, axes.get(x), y, joined=plot.kind == "lines")
        panel.set(xlabel=short_name(x), title=f"{short_name(plot.panels)}: {name}" if plot.panels else None)
        if plot.log_x:
            panel.set_xscale("log", base=2)
            panel.xaxis.set_major_formatter("{x:g}")
    legend = ", ".join(map(short_name, series))
    with_bars = f"{y} (± standard error)" if summary[f"{y} se"].notna().any() else y
    panels[0, 0].set_ylabel(legend if plot.kind == "heatmap" else with_bars)
    if series and plot.kind != "heatmap":
        figure.legend(
            *panels[0, 0].get_legend_handles_labels(), title=legend, loc="outside right center", frameon=False
        )
    figure.suptitle(f"{title}: {y}" if plot.kind == "heatmap" else title)
    if x not in axes:
        figure.draw_without_rendering()  # the places of the points are known only now
        for panel, (_, part) in zip(panels[0], parts, strict=True):
            # On a frontier nothing else says which setting a point is.
            named = [
                (point, ", ".join(same[along]), f"C{number}")
                for number, (_, rows) in enumerate(_split(part, series))
                for point, same in rows.groupby([x, y], sort=False)
            ]
            name_points(panel, named)
    return figure


Lines = Sequence[tuple[str, pd.DataFrame]]


def _lines(panel: Axes, lines: Lines, x: str, values: Sequence[str] | None, y: str, *, joined: bool) -> None:
    for number, (name, rows) in enumerate(lines):
        places = rows[x] if values is None else rows[x].map(list(values).index)
        spread = rows[f"{x} se"] if values is None else None
        style = MARKERS[number % len(MARKERS)] + "-" * joined
        up, across = (None if part is None or part.isna().all() else part for part in (rows[f"{y} se"], spread))
        panel.errorbar(places, rows[y], up, across, style, label=name, markersize=5 if joined else 7, capsize=2)
    if values is None:
        panel.margins(0.14, 0.25)  # for the points' names
    else:
        _label(panel, values)


def _bars(panel: Axes, lines: Lines, x: str, values: Any, y: str) -> None:
    width = 0.8 / len(lines)
    for number, (name, rows) in enumerate(lines):
        places = rows[x].map(list(values).index) + (number + 0.5) * width - 0.4
        bars = panel.bar(places, rows[y], width, yerr=rows[f"{y} se"].fillna(0), label=name, capsize=0)
        panel.bar_label(bars, fmt="%.3g", fontsize=8, padding=2, rotation=90 * (len(lines) * len(values) > 10))
    panel.grid(visible=False, axis="x")
    panel.margins(y=0.15)
    _label(panel, values)


def _heatmap(panel: Axes, lines: Lines, x: str, values: Sequence[str], y: str, limits: tuple[float, float]) -> None:
    means, errors = (
        np.array([rows.set_index(x)[column].reindex(values) for _, rows in lines], dtype=float)
        for column in (y, f"{y} se")
    )
    panel.imshow(means, cmap="Blues", vmin=limits[0], vmax=limits[1], aspect="auto")
    for (row, column), mean in np.ndenumerate(means):
        text = f"{mean:.3g}" + ("" if np.isnan(errors[row, column]) else f"\n± {errors[row, column]:.1g}")
        dark = mean > 0.4 * limits[0] + 0.6 * limits[1]
        panel.text(column, row, text, ha="center", va="center", color="white" if dark else "black")
    panel.set_yticks(range(len(lines)), [name for name, _ in lines])
    panel.grid(visible=False)
    _label(panel, values)


def _label(panel: Axes, values: Sequence[str]) -> None:
    crowded = max(map(len, values)) * len(values) > 55
    panel.set_xticks(range(len(values)), values, rotation=20 * crowded, ha="right" if crowded else "center")


def _split(rows: pd.DataFrame, axes: list[str]) -> Iterator[tuple[str, pd.DataFrame]]:
    for values, part in rows.groupby(axes, sort=False) if axes else [((), rows)]:
        yield ", ".join(values), part


def short_name(name: str) -> str:
    name = "tokens per forward" if name == "tpf" else name
    return name.removeprefix("test.").removeprefix("model.").removeprefix("trainer.")


class _Shown(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a figure by itself only once pyplot has been imported."""
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()
