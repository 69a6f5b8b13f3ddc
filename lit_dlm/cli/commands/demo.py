"""`demo`: train the tiny configs side by side, and compare them on problems that they have not seen."""

import json
import logging
import signal
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from lit_dlm.analysis import Plot, SweepResults
from lit_dlm.cli.flags import Flags
from lit_dlm.config.files import locate_config, read_config
from lit_dlm.config.parsed import Parsed
from lit_dlm.console import each_warning_once, quiet
from lit_dlm.digests import digest
from lit_dlm.errors import UserError, require
from lit_dlm.evaluation.results import RESULTS_FILE, read_results
from lit_dlm.program import program
from lit_dlm.runs.folder import RunFolder
from lit_dlm.runs.planning.fetching import earlier_configs
from lit_dlm.runs.processes.pool import Processes, Slot
from lit_dlm.runs.setting_up import set_up
from lit_dlm.storage.atomic import replacing

log = logging.getLogger(__name__)

FOLDER = Path("runs/demo")
MEASURES = ["accuracy", "tpf", "tokens_per_second"]
HEADER = f"{'method':<16}{'setting':<28}{'accuracy':>9}{'TPF':>7}{'tokens/s':>10}"


@dataclass(eq=False)
class Training:
    config: str
    needs: list["Training"]
    finished: RunFolder | None = None
    method: str = ""

    @property
    def name(self) -> str:
        return Path(self.config).stem

    def command(self) -> list[str]:
        return ["fit", "--config", self.config]

    def conclude(self) -> None:
        with quiet(logging.WARNING):  # the command itself has given them
            ready = set_up(Parsed(self.command()))
            self.finished = ready.training().claim()
        self.method = type(ready.model).__module__.removeprefix("lit_dlm.methods.").partition(".")[0]


@dataclass(eq=False)
class Test:
    needs: list[Training]
    setting: str
    overrides: dict[str, Any]
    row: dict[str, Any] = field(default_factory=dict)
    problems: int = 0

    @property
    def name(self) -> str:
        return f"testing {self.needs[0].name}"

    @property
    def run(self) -> RunFolder:
        assert self.needs[0].finished is not None
        return self.needs[0].finished

    @property
    def results(self) -> Path:
        return self.run.path / "tests" / f"demo-{digest([self.overrides, self.run.model_step], 8)}"

    def command(self) -> list[str]:
        own = {"ckpt_path": self.run.path, "output": self.results / RESULTS_FILE, "reuse": True}
        return ["test", *(f"--{key}={value}" for key, value in (self.overrides | own).items())]

    def conclude(self) -> None:
        method = self.needs[0].method
        results = read_results(self.results)
        figures, self.problems = results["figures"], len(results["examples"])
        self.row = {"method": method, "setting": self.setting, **{name: figures[name] for name in MEASURES}}
        log.info(_line(self.row))


@each_warning_once()
def main(args: list[str]) -> None:
    parser = Flags("demo", "Train every method on the built-in task, and compare them. A second call reuses the runs.")
    parser.add_argument("--config", default="demo", help="What to train and compare. See configs/demo.yaml.")
    jobs = _jobs(read_config(locate_config(parser.read(args[1:]).config)))
    log.info(f"Training on the CPU, in about 12 minutes on two cores. The commands' logs are in {FOLDER}/logs.\n")
    log.info(HEADER)
    _run(jobs)
    tests = [job for job in jobs if isinstance(job, Test)]
    rows = [test.row for test in tests]
    _write(rows)
    print("\n".join([f"\nOn {tests[0].problems} unseen problems:\n", HEADER, *map(_line, rows), ""]))
    log.info(f"TPF is tokens per forward pass, and tokens/s are of one core. {FOLDER} has figure.png and results.json.")
    example = tests[-1].run.path
    log.info(f'Next: {program()} generate {example} "Ann has 7 pens , buys 5 , loses 3 . how many ?" --pause 0.2')


def _jobs(plan: dict[str, Any]) -> list[Training | Test]:
    """In the order in which they start, as far as what they need allows."""
    runs = plan.get("runs") or []
    require(
        runs and all(entry.get("config") and entry.get("settings") for entry in runs),
        "See configs/demo.yaml: a demo needs `runs`, each with `config` and `settings`.",
    )
    trainings = {locate_config(entry["config"]).resolve(): Training(entry["config"], []) for entry in runs}
    jobs: list[Training | Test] = []
    for entry in runs:
        training = trainings[locate_config(entry["config"]).resolve()]
        earlier = (config.resolve() for config in earlier_configs(Parsed(training.command())))
        training.needs = [trainings[config] for config in earlier if config in trainings]
        tests = [Test([training], name, {**plan.get("test", {}), **own}) for name, own in entry["settings"].items()]
        # A chain of runs takes longest, so no test holds it up. Only the first run's do, for an early result.
        chained = [jobs.index(needed) for needed in training.needs if needed in jobs[1:]]
        jobs.insert(max(chained) + 1 if chained else len(jobs), training)
        jobs += tests
    return jobs


def _run(jobs: list[Training | Test]) -> None:
    processes, cores = Processes(), torch.get_num_threads()
    waiting, running = list(jobs), dict[Future[str], Training | Test]()
    with processes.watched("Demo", len(jobs)) as bar, ThreadPoolExecutor(cores) as pool:
        while waiting or running:
            ready = [job for job in waiting if all(needed.finished for needed in job.needs)][: cores - len(running)]
            require(ready or running, "The demo's configs start from each other in a circle.")
            for job in ready:
                # A job that all others wait for gets all cores. Otherwise threads would spin against each other.
                # Tests always have one, so that their speeds compare.
                slot = Slot(None, cores if isinstance(job, Training) and len(ready) == 1 and not running else 1)
                file = FOLDER / "logs" / f"{jobs.index(job)}-{job.name.replace(' ', '-')}.log"
                running[pool.submit(processes.run, job.command(), slot, file, job.name)] = job
                waiting.remove(job)
            for done in wait(running, return_when=FIRST_COMPLETED).done:
                job, error = running.pop(done), done.result()
                if processes.stopped_by:
                    return
                if error:
                    processes.stop(signal.SIGTERM)
                    raise UserError(f"{job.name} failed: {error}")
                job.conclude()
                bar.update()


def _write(rows: list[dict[str, Any]]) -> None:
    with replacing(FOLDER / "results.json") as partial:
        partial.write_text(json.dumps(rows, indent=2) + "\n")
    table = pd.DataFrame(rows).assign(seed=0, run="", error="")
    axes = {axis: list(table[axis].unique()) for axis in ("method", "setting")}
    title = "The methods on the built-in task"
    SweepResults(title, axes, MEASURES, Plot(x="tpf", kind="points"), table).write(FOLDER)


def _line(row: dict[str, Any]) -> str:
    return "{method:<16}{setting:<28}{accuracy:>9.1%}{tpf:>7.2f}{tokens_per_second:>10,.0f}".format(**row)
