"""A whole sweep: plan its points, check them, run them, and gather their results."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from lit_dlm.analysis import SweepResults, read_run
from lit_dlm.analysis.sweeps import SWEEPS
from lit_dlm.config.arguments import as_text
from lit_dlm.config.files import locate_config, read_config
from lit_dlm.console import each_warning_once, quiet
from lit_dlm.digests import digest
from lit_dlm.errors import UserError, require
from lit_dlm.evaluation.results import read_results
from lit_dlm.runs.processes import fork_server
from lit_dlm.runs.processes.pool import Command, Slot, make_slots, run_all
from lit_dlm.runs.sweeping.comparing import Tested, differences
from lit_dlm.runs.sweeping.file import Setting, Sweep
from lit_dlm.runs.sweeping.points import Point, check, plan_points
from lit_dlm.storage.formats import LOG_FOLDER

log = logging.getLogger(__name__)


@each_warning_once()
def sweep(
    config: str | Path | Mapping[str, Any],
    *,
    base: str | Path | Sequence[str] = (),
    seeds: Sequence[int] | None = None,
    grid: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    retest: bool = False,
    runs: str | Path = SWEEPS,
    output: str | Path | None = None,
) -> SweepResults:
    """Train and test a grid of settings, each in a process of its own. Finished runs and tests are not repeated.

    Args:
        config: A sweep file, such as `sweeps/block_size`, or its content as a dict.
        base: A config in place of the sweep's base, or `OLD=NEW` for any of its configs.
        seeds: In place of the sweep's.
        grid: Axes in place of the sweep's, or beside them.
        overrides: Settings for every point, such as `{"trainer.max_steps": 100}`.
        jobs: Runs at once. By default one for each GPU, or one on the CPU.
        retest: Run finished tests again.
        runs: The folder of all sweeps, which share their runs.
        output: The folder for the table and the figure. By default the sweep's name in `runs`.
    """
    fork_server.started()  # so that its imports run beside the checks
    planned = PlannedSweep(*_plain([config, base, seeds, grid, overrides or {}, runs, output]))
    results = planned.run(jobs, retest=retest)
    planned.require_all()
    return results


class PlannedSweep:
    """The points of a sweep, and the folder of its results. The arguments are those of `sweep`, as plain values."""

    def __init__(
        self, config: Any, base: Any, seeds: Any, grid: Any, overrides: dict[str, Any], runs: str, output: str | None
    ) -> None:
        require(isinstance(config, str | dict), "A sweep is the name of a file, or a dict with the same content.")
        require(grid is None or isinstance(grid, dict), "The grid must be like {key: [values]}.")
        if isinstance(config, str):
            name, config = (file := locate_config(config)).stem, read_config(file)
        else:
            name = f"sweep-{digest(repr(config), 6)}"
        config |= {"seeds": seeds} if seeds else {}
        config |= {"grid": {**(config.get("grid") or {}), **grid}} if grid else {}
        if (
            isinstance(baseline := config.get("baseline"), dict)
            and len(baseline) == 1
            and baseline.keys() & (grid or ())
        ):
            config["baseline"] = _still_among(baseline, grid)
        bases = [base] if isinstance(base, str) else base
        overrides = {key: as_text(value) for key, value in overrides.items()}
        changes = [bases, overrides, seeds, grid]
        suffix = f"-{digest(repr(changes), 6)}" if any(changes) else ""
        self.folder = Path(output or Path(runs, name + suffix))
        self.sweep = Sweep.parse(config, name)
        self.settings = list(self.sweep.settings(self.sweep.swaps(bases), overrides))
        self.points = plan_points(self.settings, self.sweep.seeds, Path(runs, "points"))
        self._tests: dict[Command, tuple[Point, Setting]] = {}

    def run(self, jobs: int | None, *, retest: bool) -> SweepResults:
        require(jobs is None or jobs >= 1, f"jobs must be at least 1, not {jobs}.")
        sweep, points = self.sweep, self.points
        log.info(
            f"{sweep.title}: {len(self.settings)} setting(s) under {len(sweep.seeds)} seed(s), "
            f"from {len(points)} run(s)."
        )
        with quiet():
            for point in tqdm([p for p in points if p.seed == sweep.seeds[0]], "Checking", leave=False, disable=None):
                check(point)
        self._run(points, make_slots(jobs, max(point.devices for point in points)), logged=True, retest=retest)
        (results := self._results()).write(self.folder)
        return results

    def run_point(self, number: int, *, retest: bool) -> None:
        require(0 <= number < len(self.points), f"--point must be from 0 to {len(self.points) - 1}, not {number}.")
        with quiet():
            check(self.points[number])
        self._run([self.points[number]], make_slots(1, 0), logged=False, retest=retest)

    def require_all(self) -> None:
        failed = sum(bool(test.error) for test in self._tests)
        require(not failed, f"{failed} of {len(self._tests)} results are missing. The same command tries them again.")

    def _run(self, points: Sequence[Point], slots: Sequence[Slot], *, logged: bool, retest: bool) -> None:
        chains: dict[Command, list[Command]] = {}  # each training's tests
        for point in points:
            file = point.folder / "sweep.log" if logged else None
            chain = [Command("fit", point.fit_command(), file)]
            for setting in point.settings:
                # One after the other, since they share a log.
                chain.append(Command("test", point.test_command(setting, reuse=not retest), file, chain[-1:]))
                self._tests[chain[-1]] = point, setting
            chains[chain[0]] = chain[1:]

        def report(ended: Command) -> None:
            if ended.error:
                lost = chains.get(ended, [ended])
                for test in lost:
                    test.error = ended.error
                point, setting = self._tests[lost[0]]
                see = f" See {ended.log_file}." if logged else ""
                log.warning(f"Failed at {setting}, seed {point.seed}: {ended.error}{see}")

        run_all("Sweep", [command for fit, tests in chains.items() for command in (fit, *tests)], slots, report)

    def _results(self) -> SweepResults:
        sweep, rows, tested = self.sweep, [], []
        for test, (point, setting) in sorted(self._tests.items(), key=lambda item: self.settings.index(item[1][1])):
            rows.append({**setting.labels, "seed": point.seed, "run": point.folder.name, "error": test.error})
            if not test.error:
                results = read_results(point.results(setting))
                rows[-1] |= results["figures"] | _validation(point.folder)
                tested.append(Tested.of(point, setting, rows[-1], results["examples"], sweep.measures))
        table = pd.DataFrame(rows)
        for measure in sweep.measures:
            if measure not in table and not table["error"].all():
                log.warning(f"No run has the measure {measure}. They have: {', '.join(table.select_dtypes('number'))}.")
        axes = {axis: list(values) for axis, values in sweep.grid.items()}
        compared = differences(sweep, self.settings, tested)
        return SweepResults(sweep.title, axes, sweep.measures, sweep.plot, table, dict([sweep.baseline]), compared)


def _plain(value: Any) -> Any:
    """As a file would give it: tuples, ranges and arrays become lists, and paths become text."""

    def convert(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if isinstance(item, Mapping | range):
            return dict(item) if isinstance(item, Mapping) else list(item)
        if hasattr(item, "tolist"):
            return item.tolist()
        raise UserError(f"A sweep takes what a file can hold, not a {type(item).__name__}: give its name or its path.")

    return json.loads(json.dumps(value, default=convert))


def _still_among(baseline: dict[str, Any], grid: Mapping[str, Any]) -> dict[str, Any]:
    """The file's baseline or, if its axis has been given other values, the first of those."""
    [(axis, label)] = baseline.items()
    values = grid[axis] if isinstance(grid[axis], list | dict) else ()
    return {axis: label if as_text(label) in map(as_text, values) else next(iter(values), label)}


def _validation(run: Path) -> dict[str, float]:
    """The last value of what the run logged beside its training curves."""
    if not (run / LOG_FOLDER).is_dir():
        return {}
    last = read_run(run).ffill().iloc[-1]
    return {str(tag): value for tag, value in last.items() if not str(tag).startswith(("train/", "learning_rate/"))}
