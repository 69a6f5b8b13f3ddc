"""Train and test a grid of settings under several seeds, and make a table and a figure of it.

Any other `--section.key value` is set at every point.
"""

import argparse
import logging
from typing import Any

import yaml

from lit_dlm.analysis.sweeps import SWEEPS
from lit_dlm.cli.flags import Flags
from lit_dlm.console import each_warning_once
from lit_dlm.errors import require
from lit_dlm.program import installed
from lit_dlm.runs.sweeping.running import PlannedSweep

log = logging.getLogger(__name__)


@each_warning_once()
def main(args: list[str]) -> None:
    given, overrides = _parse(args[1:])
    sweep = PlannedSweep(given.config, given.base, given.seeds, given.grid, overrides, given.runs, given.output)
    if given.list:
        for number, point in enumerate(sweep.points):
            print(f"{number:<4}{point.folder}  {point.settings[0]}  ({len(point.settings)} to test)")
    elif given.point is not None:
        sweep.run_point(given.point, retest=given.retest)
        log.info(f"When all points have run, the same command without --point writes {sweep.folder}.")
    else:
        print(f"\n{sweep.run(given.jobs, retest=given.retest).report()}\n")
        log.info(f"{sweep.folder} has these tables, the figures and results.csv.")
        log.info(f"Next: {installed('tensorboard', '--logdir', given.runs)}")
    sweep.require_all()


def _parse(args: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    add = (parser := Flags("sweep", __doc__)).add_argument
    add("--config", required=True, help="A sweep file, such as sweeps/block_size.")
    add("--base", action="append", default=[], help="A config in place of the base, or OLD=NEW for any of its configs.")
    add("--seeds", type=_yaml, help="In place of the file's, such as '[0, 1, 2]'.")
    add("--grid", type=_yaml, help="Axes in place of the file's or beside them, such as '{model.block_size: [4, 8]}'.")
    add("--jobs", type=int, help="Runs at once. By default one for each GPU, or one on the CPU.")
    add("--retest", action="store_true", help="Run finished tests again, as for speeds on a quiet machine.")
    add("--list", action="store_true", help="Print the numbered points, and run nothing.")
    add("--point", type=int, help="Run only this point: one training and its tests. For a SLURM array.")
    add("--runs", default=SWEEPS, help="The folder of all sweeps, which share their runs.")
    add("--output", help="The folder for the table and the figure. By default the sweep's name in --runs.")
    options, rest = parser.parse_known_args(args)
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
