"""`sweep`: train and test a grid of settings under several seeds, and make a table and a figure of it."""

import argparse
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import pandas as pd
import yaml
from tqdm.auto import tqdm

from lit_dlm.analysis import SweepResults, read_run
from lit_dlm.analysis.sweeps import SWEEPS
from lit_dlm.cli.flags import Flags
from lit_dlm.config.files import locate_config, read_config
from lit_dlm.console import each_warning_once, quiet
from lit_dlm.digests import digest
from lit_dlm.errors import UserError, require
from lit_dlm.evaluation.results import read_results
from lit_dlm.runs.processes.pool import Processes, Slot, make_slots
from lit_dlm.runs.sweeping.file import Setting, Sweep, config_key
from lit_dlm.runs.sweeping.points import Point, check, plan_points

log = logging.getLogger(__name__)

#: What went wrong, or nothing, by a point's folder and a setting's arguments for `test`.
Errors = dict[tuple[Path, tuple[str, ...]], str]


@each_warning_once()
def main(args: list[str]) -> None:
    options, overrides = _parse(args[1:])
    file = locate_config(options.config)
    given = {"seeds": options.seeds, "grid": options.grid}
    content = read_config(file)
    content |= {"seeds": options.seeds} if options.seeds else {}
    content |= {"grid": {**(content.get("grid") or {}), **options.grid}} if options.grid else {}
    sweep = Sweep.parse(content, file.stem)
    settings = list(sweep.settings(_swaps(options.base, sweep), overrides))
    changes = [options.base, overrides, *given.values()]
    suffix = f"-{digest(repr(changes), 6)}" if any(changes) else ""
    folder = options.output or options.runs / f"{file.stem}{suffix}"
    points = plan_points(settings, sweep.seeds, options.runs / "points")
    if options.list:
        for number, point in enumerate(points):
            print(f"{number:<4}{point.folder}  {point.settings[0]}  ({len(point.settings)} to test)")
        return
    if options.point is not None:
        require(0 <= options.point < len(points), f"--point must be from 0 to {len(points) - 1}, not {options.point}.")
        with quiet():
            check(points[options.point])
        errors = _run(
            [points[options.point]], [Slot(None, make_slots(1, 0)[0].threads)], logged=False, reuse=not options.retest
        )
        log.info(f"When all points have run, the same command without --point writes {folder}.")
    else:
        log.info(
            f"{sweep.title}: {len(settings)} setting(s) under {len(sweep.seeds)} seed(s), from {len(points)} run(s)."
        )
        with quiet():
            for point in tqdm([p for p in points if p.seed == sweep.seeds[0]], "Checking", leave=False, disable=None):
                check(point)
        errors = _run(
            points,
            make_slots(options.jobs, max(point.devices for point in points)),
            logged=True,
            reuse=not options.retest,
        )
        results = _collect(sweep, settings, points, errors)
        results.write(folder)
        print(f"\n{results.table()}\n")
        log.info(f"{folder} has results.csv, table.md and figure.png. Next: tensorboard --logdir {options.runs}")
    if failed := [error for error in errors.values() if error]:
        raise UserError(f"{len(failed)} of {len(errors)} results are missing. The same command tries them again.")


def _parse(args: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    description = "Train and test a grid of settings under several seeds, and make a table and a figure of it."
    parser = Flags("sweep", description, epilog="Any other `--section.key value` is set at every point.")
    add = parser.add_argument
    add("--config", required=True, help="A sweep file, such as sweeps/block_size.")
    add(
        "--base",
        action="append",
        default=[],
        help="A config in place of the sweep's base, or OLD=NEW for any of its configs.",
    )
    add("--seeds", type=_yaml, help="In place of the file's, such as [0,1,2].")
    add(
        "--grid", type=_yaml, help="Axes in place of the file's or beside them, such as '{model.block_size: [16, 64]}'."
    )
    add("--jobs", type=int, help="Runs at once. By default one for each GPU, or one on the CPU.")
    add("--retest", action="store_true", help="Run finished tests again, as for speeds on a quiet machine.")
    add("--list", action="store_true", help="Print the numbered points, and run nothing.")
    add("--point", type=int, help="Run only this point: one training and its tests. For a SLURM array.")
    add("--runs", type=Path, default=SWEEPS, help="The folder of all sweeps, which share their runs.")
    add("--output", type=Path, help="The folder for the table and the figure. By default the sweep's name in --runs.")
    options, rest = parser.parse_known_args(args)
    require(options.jobs is None or options.jobs >= 1, f"--jobs must be at least 1, not {options.jobs}.")
    require(options.grid is None or isinstance(options.grid, dict), "--grid must be like '{key: [values]}'.")
    overrides, remaining = {}, iter(rest)
    for argument in remaining:
        key, equals, value = argument.partition("=")
        if not (key.startswith("--") and "." in key):
            parser.refuse(argument)
        overrides[key[2:]] = value if equals else next(remaining, "")
        require(overrides[key[2:]], f"{key} needs a value.")
    return options, overrides


def _yaml(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise argparse.ArgumentTypeError(f"{text} is not valid YAML") from error


def _swaps(bases: Sequence[str], sweep: Sweep) -> dict[str, str]:
    """All of a study's models or none, so that no oversight sets the user's model against a tiny one."""
    swaps = {config_key(old or sweep.base[0]): new for old, _, new in (base.rpartition("=") for base in bases)}
    models, overlays = sweep.configs()
    for old in swaps:
        require(old in models | overlays, f"--base: the sweep names no config {old}.")
    for left in sorted(models - swaps.keys()) if swaps.keys() & models else ():
        raise UserError(f"The sweep also uses {left}: add --base {left}=CONFIG, which may be the same again.")
    return swaps


def _run(points: Sequence[Point], slots: Sequence[Slot], *, logged: bool, reuse: bool) -> Errors:
    processes, free, errors = Processes(), SimpleQueue[Slot](), Errors()
    for slot in slots:
        free.put(slot)

    def run_point(point: Point) -> None:
        slot, file = free.get(), point.folder / "sweep.log" if logged else None
        try:
            untrained = processes.run(point.fit_command(), slot, file)
            bar.update()
            for setting in point.settings:
                error = untrained or processes.run(point.test_command(setting, reuse=reuse), slot, file)
                errors[point.folder, setting.decoding] = error
                bar.update()
                if error and not processes.stopped_by and (not untrained or setting is point.settings[0]):
                    log.warning(f"Failed at {setting}, seed {point.seed}: {error}" + (f" See {file}." if file else ""))
        finally:
            free.put(slot)

    total = sum(1 + len(point.settings) for point in points)
    with processes.watched("Sweep", total, shown=logged) as bar, ThreadPoolExecutor(len(slots)) as pool:
        list(pool.map(run_point, points))
    return errors


def _collect(sweep: Sweep, settings: Sequence[Setting], points: Sequence[Point], errors: Errors) -> SweepResults:
    rows = []
    for setting in settings:
        for point in (point for point in points if setting in point.settings):
            error = errors[point.folder, setting.decoding]
            row = {**setting.labels, "seed": point.seed, "run": point.folder.name, "error": error}
            rows.append(
                row if error else row | read_results(point.results(setting))["figures"] | _validation(point.folder)
            )
    table = pd.DataFrame(rows)
    for measure in sweep.measures:
        if measure not in table and not all(errors.values()):
            log.warning(f"No run has the measure {measure}. They have: {', '.join(table.select_dtypes('number'))}.")
    axes = {axis: list(values) for axis, values in sweep.grid.items()}
    return SweepResults(sweep.title, axes, sweep.measures, sweep.plot, table)


def _validation(run: Path) -> dict[str, float]:
    """The last value of what the run logged beside its training curves."""
    if not (run / "tensorboard").is_dir():
        return {}
    last = read_run(run).ffill().iloc[-1]
    return {str(tag): value for tag, value in last.items() if not str(tag).startswith(("train/", "learning_rate/"))}
