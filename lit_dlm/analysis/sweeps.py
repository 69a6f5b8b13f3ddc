"""A sweep's results: its table, its figure, and the folder that holds them."""

import json
import math
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from tabulate import tabulate
from torch.utils.tensorboard import SummaryWriter

import lit_dlm
from lit_dlm.analysis import differences
from lit_dlm.analysis.figures import Plot, draw, short_name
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
        baseline: The axis whose values are compared, with the value that they are compared to.
        differences: Indexed by the axes, one for each other setting and each `measure`: the `baseline`'s value, the
            `difference` with its 95% interval from `low` to `high`, the `verdict`, the `seeds_needed`, the numbers of
            paired `seeds` and of `questions` (0 if only seeds count), and the settings that are `changed`.
    """

    title: str
    axes: dict[str, list[str]]
    measures: list[str]
    plot: Plot
    rows: pd.DataFrame
    baseline: dict[str, str] = field(default_factory=dict)
    differences: pd.DataFrame = field(default_factory=pd.DataFrame)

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
        """In Markdown, as mean ± standard error. A mean that leaves out a seed's NaN says so."""
        rows = self.rows.reindex(columns=[*self.axes, *self.measures])
        counts = rows.groupby(list(self.axes), sort=False).count().to_dict("records")
        lines = [[*self.axes, *self.measures, "seeds"]]
        for row, count in zip(self.summary().to_dict("records"), counts, strict=True):
            figures = [
                _with_error(row[name], row[f"{name} se"]) + f" (of {count[name]})" * (0 < count[name] < row["seeds"])
                for name in self.measures
            ]
            lines.append([*(row[axis] for axis in self.axes), *figures, str(row["seeds"])])
        return _markdown(lines)

    def verdicts(self) -> str:
        """In Markdown: each setting's difference from its baseline. Empty if there is nothing to compare."""
        if self.differences.empty:
            return ""
        lines = [[*self.axes, "measure", "baseline", "difference (95% interval)", "seeds × questions", "verdict"]]
        several, compared = {}, list(self.axes).index(next(iter(self.baseline)))
        for labels, row in zip(self.differences.index, self.differences.to_dict("records"), strict=True):
            lines.append([*labels, row["measure"], *differences.describe(row)])
            if ", " in row["changed"]:
                several[labels[compared]] = row["changed"]
        notes = [f"{arm} changes several settings at once: {changed}." for arm, changed in several.items()]
        heading = f"Against {self._baseline_name()}, on paired seeds."
        return "\n\n".join([for_table_cell(heading), _markdown(lines), *map(for_table_cell, notes)])

    def differences_figure(self) -> Figure:
        require(not self.differences.empty, f"{self.title} has no setting with a baseline to compare it to.")
        return differences.draw_differences(self.differences, f"{self.title}\nagainst {self._baseline_name()}")

    def _baseline_name(self) -> str:
        [(axis, label)] = self.baseline.items()
        return f"{short_name(axis)} {label}"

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
        described["baseline"] = self.baseline
        description = json.dumps({"format_version": FORMAT_VERSION, **described}, indent=2, ensure_ascii=False)
        texts = {column: self.rows[column].map(for_csv) for column in (*self.axes, *TEXT_COLUMNS)}
        files = {
            "sweep.json": description + "\n",
            "results.csv": self.rows.assign(**texts).rename(columns=for_csv).to_csv(index=False, float_format="%.6g"),
            "table.md": f"{for_table_cell(self.title)}. Mean ± standard error over the seeds.\n\n{self.report()}\n",
            "differences.csv": _as_csv(self.differences),
        }
        for name, text in files.items():
            with replacing(folder / name) as partial:
                partial.write_text(text, encoding="utf-8", newline="")
        with replacing(folder / "figure.png") as partial:
            self.figure().savefig(partial, format="png")
        if not self.differences.empty:
            with replacing(folder / "differences.png") as partial:
                self.differences_figure().savefig(partial, format="png")
        with replacing(folder / "hparams") as partial, SummaryWriter(str(partial)) as writer:
            for number, row in enumerate(self.rows[self.rows["error"] == ""].to_dict("records")):
                figures = {f"sweep/{measure}": row.get(measure, math.nan) for measure in self.measures}
                writer.add_hparams({key: row[key] for key in (*self.axes, "seed")}, figures, run_name=f"{number:03d}")

    def report(self) -> str:
        """The table and the verdicts."""
        return f"{self.table()}\n\n{self.verdicts()}".rstrip()

    _repr_markdown_ = report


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
    described = stored["title"], stored["axes"], stored["measures"], Plot(**stored["plot"])
    if "baseline" not in stored:  # the first release compared nothing
        return SweepResults(*described, rows)
    return SweepResults(
        *described, rows, stored["baseline"], _from_csv(folder / "differences.csv", list(stored["axes"]))
    )


def _as_csv(compared: pd.DataFrame) -> str:
    table = compared.reset_index(allow_duplicates=True).map(
        lambda cell: for_csv(cell) if isinstance(cell, str) else cell
    )
    return table.rename(columns=for_csv).to_csv(index=False, float_format="%.6g")


def _from_csv(file: Path, axes: list[str]) -> pd.DataFrame:
    cells = pd.read_csv(file, header=None, dtype=str, na_filter=False)
    if len(cells) == 1:
        return pd.DataFrame()
    labels, values = cells.iloc[1:, : len(axes)].map(from_csv), cells.iloc[:, len(axes) :]
    columns = {
        name: column.map(from_csv) if name in differences.TEXT_COLUMNS else pd.to_numeric(column)
        for name, (_, column) in zip(values.iloc[0], values.iloc[1:].items(), strict=True)
    }
    return pd.DataFrame(columns).set_axis(pd.MultiIndex.from_frame(labels, names=axes))


def _markdown(lines: list[list[str]]) -> str:
    cells = [[for_table_cell(cell) for cell in line] for line in lines]
    return tabulate(cells, "firstrow", "github", disable_numparse=True)


def _with_error(mean: float, error: float) -> str:
    if math.isnan(mean):
        return ""
    decimals = 3 if abs(mean) < 1 else 2 if abs(mean) < 10 else 1 if abs(mean) < 100 else 0
    return f"{mean:.{decimals}f}" + ("" if math.isnan(error) else f" ± {error:.{decimals}f}")
