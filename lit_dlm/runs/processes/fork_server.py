"""The process that does the imports once, which take longer than many a command, and forks one for each."""

import multiprocessing
from typing import Any


def started() -> Any:
    """Its `multiprocessing` context. The imports go on in the background."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(["lit_dlm.runs.processes.preload"])
    forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")
