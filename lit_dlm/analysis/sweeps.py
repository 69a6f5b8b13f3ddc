"""A sweep's results: its table, its figure, and the folder that holds them."""

import json
import math
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from tabulate import tabulate
from torch.utils.tensorboard import SummaryWriter

import lit_dlm
from lit_dlm.analysis.figures import Plot, draw
from lit_dlm.errors import UserError, require
from lit_dlm.escaping import for_csv, for_table_cell, from_csv
from lit_dlm.storage.atomic import replacing
from lit_dlm.storage.formats import FORMAT_VERSION
from lit_dlm.storage.integrity import read_json

SWEEPS = Path("runs/sweeps")
TEXT_COLUMNS = ("run", "error")


@dataclass(frozen=True)
class SweepResults:
    """
    Attributes:
        title: Of the study.
        axes: Each axis's values, in order.
        measures: The columns that the table shows.
        plot: How the figure is drawn by default.
        rows: One for each setting and seed: the axes as text, `seed`, `run`, `error`, and every figure.
    """

    title: str
    axes: dict[str, list[str]]
    measures: list[str]
    plot: Plot
    rows: pd.DataFrame

    def summary(self, *measures: str) -> pd.DataFrame:
        """For each setting, how many `seeds` finished, and each measure's mean and standard error, `<measure> se`."""
        measures = measures or tuple(self.measures)
        rows = self.rows.reindex(columns=[*self.axes, *measures]).assign(seeds=self.rows["error"] == "")
        groups = rows.groupby(list(self.axes), sort=False)
        columns = {"seeds": groups["seeds"].sum()}
        for measure in measures:
            columns |= {measure: groups[measure].mean(), f"{measure} se": groups[measure].sem()}
        return pd.DataFrame(columns).reset_index()

    def table(self) -> str:
        """In Markdown, as mean ± standard error."""
        lines = [[*self.axes, *self.measures, "seeds"]]
        for row in self.summary().to_dict("records"):
            figures = [_with_error(row[measure], row[f"{measure} se"]) for measure in self.measures]
            lines.append([*(row[axis] for axis in self.axes), *figures, str(row["seeds"])])
        cells = [[for_table_cell(cell) for cell in line] for line in lines]
        return tabulate(cells, "firstrow", "github", disable_numparse=True)

    def figure(self, plot: Plot | None = None) -> Figure:
        plot = plot or self.plot
        known = [*self.measures, *self.rows.select_dtypes("number")]
        plot.check(list(self.axes), list(dict.fromkeys(known)))
        y = plot.y or self.measures[0]
        if plot.kind == "profile":
            places = sorted(
                int(name.removeprefix(y)) for name in set(known) if re.fullmatch(rf"{re.escape(y)}\d+", name)
            )
            # `loss/position=` is `loss` against `position`.
            named = re.fullmatch(r"(.+)/(\w+)=", y)
            measure, axis = named.groups() if named else (f"{y}k", "k")
            parts = [
                self.summary(f"{y}{k}").rename(columns={f"{y}{k}": measure, f"{y}{k} se": f"{measure} se"})
                for k in places
            ]
            summary = pd.concat(part.assign(**{axis: str(k)}) for part, k in zip(parts, places, strict=True))
            axes = {**self.axes, axis: list(map(str, places))}
            return draw(summary, axes, Plot(panels=plot.panels), measure, self.title)
        summary = self.summary(*dict.fromkeys([y] if plot.x in (None, *self.axes) else [y, str(plot.x)]))
        return draw(summary, self.axes, plot, y, self.title)

    def write(self, folder: Path) -> None:
        described = {"title": self.title, "axes": self.axes, "measures": self.measures, "plot": asdict(self.plot)}
        description = json.dumps({"format_version": FORMAT_VERSION, **described}, indent=2, ensure_ascii=False)
        texts = {column: self.rows[column].map(for_csv) for column in (*self.axes, *TEXT_COLUMNS)}
        files = {
            "sweep.json": description + "\n",
            "results.csv": self.rows.assign(**texts).rename(columns=for_csv).to_csv(index=False, float_format="%.6g"),
            "table.md": f"{for_table_cell(self.title)}. Mean ± standard error over the seeds.\n\n{self.table()}\n",
        }
        for name, text in files.items():
            with replacing(folder / name) as partial:
                partial.write_text(text, encoding="utf-8", newline="")
        with replacing(folder / "figure.png") as partial:
            self.figure().savefig(partial, format="png")
        with replacing(folder / "hparams") as partial, SummaryWriter(str(partial)) as writer:
            for number, row in enumerate(self.rows[self.rows["error"] == ""].to_dict("records")):
                figures = {f"sweep/{measure}": row.get(measure, math.nan) for measure in self.measures}
                writer.add_hparams({key: row[key] for key in (*self.axes, "seed")}, figures, run_name=f"{number:03d}")

    def _repr_markdown_(self) -> str:
        return self.table()


def read_sweep(name: str | Path) -> SweepResults:
    """A sweep's folder, or its name: then your own results if you have run it, and otherwise those that we ship."""
    package = Path(lit_dlm.__path__[0])
    places = [Path(name), SWEEPS / name, package.parent / SWEEPS / name, package.parent / "results" / name]
    folder = next((place for place in places if (place / "sweep.json").is_file()), None)
    if folder is None:
        raise UserError(f"{name} is not a sweep's folder, nor the name of a sweep that has run.")
    stored = read_json(folder / "sweep.json", ("format_version", "title", "axes", "measures", "plot"))
    require(stored["format_version"] == FORMAT_VERSION, f"{folder} is from a later lit-dlm: upgrade it.")
    rows = pd.read_csv(folder / "results.csv", dtype=str, na_filter=False).rename(columns=from_csv)
    for column in rows:
        is_text = column in (*stored["axes"], *TEXT_COLUMNS)
        rows[column] = rows[column].map(from_csv) if is_text else pd.to_numeric(rows[column])
    return SweepResults(stored["title"], stored["axes"], stored["measures"], Plot(**stored["plot"]), rows)


def _with_error(mean: float, error: float) -> str:
    if math.isnan(mean):
        return ""
    decimals = 3 if abs(mean) < 1 else 2 if abs(mean) < 10 else 1 if abs(mean) < 100 else 0
    return f"{mean:.{decimals}f}" + ("" if math.isnan(error) else f" ± {error:.{decimals}f}")
