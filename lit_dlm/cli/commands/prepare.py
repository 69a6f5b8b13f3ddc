"""`prepare`: all that `fit` needs the network for, and its tokenising, with no GPU and no weights in memory."""

import logging
import os
import shlex

from lit_dlm.cli.flags import Flags
from lit_dlm.config.parsed import Parsed
from lit_dlm.data.readers.sources import check_names
from lit_dlm.errors import require
from lit_dlm.program import program
from lit_dlm.runs.planning.fetching import earlier_configs, fetch_models

log = logging.getLogger(__name__)

DESCRIPTION = """\
Fetch a config's models and tokenise its training and validation data, so that `fit` works offline.
Give it the arguments that you will give to `fit`; `fit --help` lists them.
If it is stopped, the same command goes on from the last whole shard."""


def main(args: list[str]) -> None:
    parser = Flags("prepare", DESCRIPTION, usage="%(prog)s --config FILE [--workers N] [--key value ...]")
    parser.add_argument(
        "--workers",
        metavar="N",
        help="processes that tokenise; by default one for each core. The shards are the same for any number",
    )
    own, rest = parser.parse_known_args(args[1:])
    workers = str(_cores()) if own.workers is None else own.workers
    require(workers.isdecimal() and int(workers) >= 1, f"--workers must be 1 or more, not {workers}.")
    _prepare(Parsed(["fit", *rest]), int(workers))
    log.info(f"Prepared. Next, with no need of the network: {program()} fit {shlex.join(rest)}")


def _prepare(fit: Parsed, workers: int) -> None:
    data = fit.data_module()
    require(data.train is not None, "There is no train data: give it with --data.train.")
    check_names(data.train)  # A misspelt name should not wait for a download.
    check_names(data.val)
    model = fetch_models(fit)
    for config in earlier_configs(fit):
        log.info(f"`fit` starts with the run of {config}: preparing that too.")
        _prepare(Parsed(["fit", "--config", str(config)]), workers)
    data.attach(model.codec(), model.context_length, seed=0)
    data.load_training_data(workers)


def _cores() -> int:
    # A batch job may be given only some of its machine's.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
