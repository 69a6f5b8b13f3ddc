"""Train every method on the built-in task, and compare them. A second call reuses the runs."""

import json
import logging
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from lit_dlm.analysis import Plot, SweepResults
from lit_dlm.cli.flags import Flags
from lit_dlm.config.arguments import trust_flags
from lit_dlm.config.files import locate_config, read_config
from lit_dlm.config.parsed import Parsed
from lit_dlm.console import each_warning_once, quiet, suggest
from lit_dlm.digests import digest
from lit_dlm.errors import require
from lit_dlm.evaluation.results import RESULTS_FILE, read_results
from lit_dlm.runs.planning.fetching import earlier_configs
from lit_dlm.runs.processes.pool import Command, make_slots, run_all
from lit_dlm.runs.setting_up import set_up
from lit_dlm.storage.atomic import replacing

log = logging.getLogger(__name__)

FOLDER = Path("runs/demo")
MEASURES = ["accuracy", "tpf", "tokens_per_second"]
HEADER = f"{'method':<16}{'setting':<28}{'accuracy':>9}{'TPF':>7}{'tokens/s':>10}"
LINE = "{method:<16}{setting:<28}{accuracy:>9.1%}{tpf:>7.2f}{tokens_per_second:>10,.0f}"
QUESTION = "Ann has 7 pens , buys 5 , loses 3 . how many ?"

#: What is known of each test. It starts as the `setting` and its `flags`, and grows as the commands end.
Tests = dict[Command, dict[str, Any]]


@each_warning_once()
def main(args: list[str]) -> None:
    parser = Flags("demo", __doc__)
    parser.add_argument("--config", default="demo", help="What to train and compare. See configs/demo.yaml.")
    commands, tests = _commands(read_config(locate_config(parser.read(args[1:]).config)))
    log.info(f"Training on the CPU, in about 12 minutes on two cores. The commands' logs are in {FOLDER}/logs.\n")
    log.info(HEADER)
    # A test has one thread, so that their speeds compare.
    run_all("Demo", commands, make_slots(torch.get_num_threads(), 0), lambda ended: _conclude(ended, tests))
    rows = [{key: test[key] for key in ("method", "setting", *MEASURES)} for test in tests.values()]
    _write(rows)
    first, last = next(iter(tests.values())), next(reversed(tests.values()))
    print(f"\nOn {first['problems']} unseen problems:\n", HEADER, *map(LINE.format_map, rows), "", sep="\n")
    log.info(f"TPF is tokens per forward pass, and tokens/s are of one core. {FOLDER} has figure.png and results.json.")
    suggest("generate", last["run"], QUESTION, "--pause", 0.2, *last["trust"])


def _commands(plan: dict[str, Any]) -> tuple[list[Command], Tests]:
    """In the order in which they start, as far as what they need allows."""
    runs = plan.get("runs") or []
    require(
        runs and all(entry.get("config") and entry.get("settings") for entry in runs),
        "See configs/demo.yaml: a demo needs `runs`, each with `config` and `settings`.",
    )
    fits = {
        locate_config(name).resolve(): Command(Path(name).stem, ["fit", "--config", name], None, spreads=True)
        for name in (entry["config"] for entry in runs)
    }
    commands, tests = list[Command](), Tests()
    for entry in runs:
        fit = fits[locate_config(entry["config"]).resolve()]
        fit.after = [fits[path] for path in map(Path.resolve, earlier_configs(Parsed(fit.arguments))) if path in fits]
        # A chain of runs takes longest, so no test holds it up. Only the first run's do, for an early result.
        chained = [commands.index(earlier) for earlier in fit.after if earlier in commands[1:]]
        if fit not in commands:
            commands.insert(max(chained) + 1 if chained else len(commands), fit)
        for setting, flags in entry["settings"].items():
            commands.append(Command(f"testing {fit.name}", ["test"], None, after=[fit]))
            tests[commands[-1]] = {"setting": setting, "flags": {**plan.get("test", {}), **flags}}
    for number, command in enumerate(commands):
        command.log_file = FOLDER / "logs" / f"{number}-{command.name.replace(' ', '-')}.log"
    return commands, tests


def _conclude(ended: Command, tests: Tests) -> None:
    """Show a test's result, or tell a training's tests where its run is."""
    require(not ended.error, f"{ended.name} failed: {ended.error}")
    if ended in tests:
        results = read_results(tests[ended]["output"])
        tests[ended] |= results["figures"] | {"problems": len(results["examples"])}
        log.info(LINE.format_map(tests[ended]))
        return
    with quiet(logging.WARNING):  # the command itself has given them
        ready = set_up(Parsed(ended.arguments))
        run = ready.training().claim()
    method = type(ready.model).__module__.removeprefix("lit_dlm.methods.").partition(".")[0]
    for command, test in tests.items():
        if ended in command.after:
            output = run.path / "tests" / f"demo-{digest([test['flags'], run.model_step], 8)}" / RESULTS_FILE
            test |= {"method": method, "run": run.path, "output": output, "trust": trust_flags(ready.model.settings())}
            flags = test["flags"] | {"ckpt_path": run.path, "output": output, "reuse": True}
            command.arguments += [*(f"--{key}={value}" for key, value in flags.items()), *test["trust"]]


def _write(rows: list[dict[str, Any]]) -> None:
    with replacing(FOLDER / "results.json") as partial:
        partial.write_text(json.dumps(rows, indent=2) + "\n")
    table = pd.DataFrame(rows).assign(seed=0, run="", error="")
    axes = {axis: list(table[axis].unique()) for axis in ("method", "setting")}
    title = "The methods on the built-in task"
    SweepResults(title, axes, MEASURES, Plot(x="tpf", kind="points"), table).write(FOLDER)
