"""Running commands, each in a process of its own."""

import importlib.util
import logging
import os
import shlex
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import std
from tqdm.auto import tqdm

from lit_dlm.callbacks.runtime.progress import Progress
from lit_dlm.cli import main
from lit_dlm.console import WARNING
from lit_dlm.data.token_cache.workers import die_with_parent
from lit_dlm.errors import Interrupted, require
from lit_dlm.runs.processes import fork_server
from lit_dlm.training.distributed.signals import listening

log = logging.getLogger(__name__)


class Slot(NamedTuple):
    """Where one run at a time goes."""

    gpus: str | None  # for CUDA_VISIBLE_DEVICES
    threads: int


def make_slots(jobs: int | None, gpus_per_run: int) -> list[Slot]:
    """By default one for each group of GPUs, or one on the CPU. More jobs than groups share them."""
    count = torch.cuda.device_count() if gpus_per_run else 0
    require(not count or count >= gpus_per_run, f"A run needs {gpus_per_run} GPUs, and there are {count}.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    groups: list[Any] = [",".join(group) for group in zip(*[iter(names)] * gpus_per_run, strict=False)] or [None]
    jobs = jobs or len(groups)
    return [Slot(groups[job % len(groups)], max(1, torch.get_num_threads() // jobs)) for job in range(jobs)]


class Processes:
    def __init__(self) -> None:
        self._context = fork_server.started()
        self._running: dict[Any, tuple[str, Any]] = {}
        self._lock = threading.RLock()
        self.stopped_by = 0

    def run(self, command: list[str], slot: Slot, file: Path | None, name: str = "") -> str:
        """Returns nothing if all went well, and otherwise what went wrong. Without a file, output is not redirected."""
        start = file.stat().st_size if file and file.exists() else 0
        with self._lock:
            if self.stopped_by:
                return "not started"
            share = self._context.RawValue("d")
            process = self._context.Process(target=_execute, args=(command, slot, file, dict(os.environ), share))
            process.start()
            self._running[process] = name or command[0], share
        process.join()
        with self._lock:
            del self._running[process]
            lines = (
                file.read_bytes()[start:].decode(errors="replace").strip().splitlines()
                if file and file.exists()
                else []
            )
        for line in lines:
            if line.startswith(WARNING):
                log.warning(line.removeprefix(WARNING))
        if process.exitcode <= 0:
            return f"{command[0]} was killed by {signal.Signals(-process.exitcode).name}" if process.exitcode else ""
        return lines[-1].removeprefix("error: ") if lines else f"{command[0]} exited with {process.exitcode}"

    def under_way(self) -> str:
        """Each running command's name, and how far it has come."""
        with self._lock:
            return ", ".join(f"{name} {share.value:.0%}" for name, share in self._running.values())

    @contextmanager
    def watched(self, title: str, commands: int, *, shown: bool = True) -> Iterator[tqdm]:
        """A bar for the caller to count commands on. A stop signal goes on to them, and raises when the block ends."""
        # In a log file every redraw stays, so there are few.
        interval, ended = 0.5 if sys.stderr.isatty() else 30, threading.Event()
        layout = "{desc}: {n}/{total} commands |{bar:20}| {elapsed}{postfix}"

        def redraw() -> None:
            while not ended.wait(interval):
                bar.set_postfix_str(self.under_way())

        with tqdm(desc=title, total=commands, bar_format=layout, mininterval=interval, disable=not shown) as bar:
            (drawing := threading.Thread(target=redraw)).start()
            try:
                with listening(self.stop):
                    yield bar
            finally:
                ended.set()
                drawing.join()
                bar.set_postfix_str("", refresh=False)
        if number := self.stopped_by:
            raise Interrupted(f"Stopped by {signal.Signals(number).name}. The same command goes on from here.", number)

    def stop(self, number: int) -> None:
        """Runs save and end, and no other starts."""
        with self._lock:
            self.stopped_by = number
            for process in self._running:
                # After a Ctrl-C, which they have had too, a second would not let them save.
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGTERM)


def _execute(command: list[str], slot: Slot, file: Path | None, environment: Mapping[str, str], share: Any) -> None:
    Progress.relay = share
    std.tqdm.set_lock(threading.RLock())  # Its own is a semaphore, of which Python warns when a signal ends us.
    threading.Thread(target=die_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment, OMP_NUM_THREADS=str(slot.threads))
    if slot.gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = slot.gpus
    torch.set_num_threads(slot.threads)
    if file is not None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as opened:
            print(f"$ {shlex.join(command)}", file=opened, flush=True)
            for stream in (1, 2):
                os.dup2(opened.fileno(), stream)
    # By these two Lightning starts a run's other ranks.
    sys.argv, sys.modules["__main__"].__spec__ = ["lit-dlm", *command], importlib.util.find_spec("lit_dlm.__main__")
    main(command)
