"""Fetch a config's models and tokenise its training and validation data, so that `fit` works offline.

Give it the arguments that you will give to `fit`; `fit --help` lists them. It needs no GPU and loads no weights.
If it is stopped, the same command goes on from the last whole shard.
"""

import logging
import os
from typing import Any

from lit_dlm.cli.flags import Flags
from lit_dlm.config.parsed import Parsed
from lit_dlm.console import suggest
from lit_dlm.data.readers.sources import check_names
from lit_dlm.errors import require
from lit_dlm.runs.planning.fetching import earlier_configs, fetch_models
from lit_dlm.runs.setting_up import is_of_first_release
from lit_dlm.storage.settings import import_class

log = logging.getLogger(__name__)


def main(args: list[str]) -> None:
    parser = Flags("prepare", __doc__, usage="%(prog)s --config FILE [--workers N] [--key value ...]")
    # A batch job may be given only some of its machine's cores.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    parser.add_argument("--workers", type=int, default=cores, metavar="N", help="Processes. By default one per core.")
    own, rest = parser.parse_known_args(args[1:])
    require(own.workers >= 1, f"--workers must be 1 or more, not {own.workers}.")
    _prepare(Parsed(["fit", *rest]), own.workers)
    log.info("Prepared. `fit` has no need of the network now.")
    suggest("fit", *rest)


def _prepare(fit: Parsed, workers: int) -> None:
    data = fit.data_module()
    require(data.train is not None, "There is no train data: give it with --data.train.")
    check_names(data.train)  # A misspelt name should not wait for a download.
    check_names(data.val)
    model = fetch_models(fit)
    for config in earlier_configs(fit):
        log.info(f"`fit` starts with the run of {config}: preparing that too.")
        _prepare(Parsed(["fit", "--config", str(config)]), workers)
    method: Any = import_class(fit.settings.model.class_path, trust_classes=True)
    data.attach(model.codec(), model.context_length, seed=0, branches=method.reads_branches)
    data.read_as_first_released(is_of_first_release(fit))
    data.load_training_data(workers)
