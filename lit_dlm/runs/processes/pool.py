"""Running commands, each in a process of its own, as soon as a slot is free and what they need has ended."""

import logging
import os
import runpy
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from tqdm import std
from tqdm.auto import tqdm

from lit_dlm.callbacks.runtime.progress import Progress
from lit_dlm.console import WARNING
from lit_dlm.data.token_cache.workers import die_with_parent
from lit_dlm.errors import Interrupted, require
from lit_dlm.runs.processes import fork_server
from lit_dlm.training.distributed.signals import POLL_SECONDS, listening

log = logging.getLogger(__name__)

BAR = "{desc}: {n}/{total} commands |{bar:20}| {elapsed}{postfix}"


class Slot(NamedTuple):
    """Where one command at a time goes."""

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


@dataclass(eq=False)
class Command:
    name: str
    arguments: list[str]
    log_file: Path | None  # Without one, its output is not redirected.
    after: list["Command"] = field(default_factory=list)  # These have to end first, well or not.
    spreads: bool = False  # It takes the threads of every slot, if all other commands wait for it.
    error: str | None = None  # None until it has ended, and empty if all went well


def run_all(title: str, commands: Sequence[Command], slots: Sequence[Slot], on_end: Callable[[Command], None]) -> None:
    """Earlier commands start first. `on_end` may complete those that wait, or give them an error in place of a run.

    After a stop signal or an exception the running commands save and end, and no other starts.
    """
    running, free, signals = list[_Process](), list(slots), list[int]()
    interval = POLL_SECONDS if sys.stderr.isatty() else 30  # In a log file every redraw stays, so there are few.
    options: dict[str, Any] = {"mininterval": interval, "miniters": 0, "disable": not commands[0].log_file}
    waiting = list(commands)
    with tqdm(desc=title, total=len(commands), bar_format=BAR, **options) as bar, listening(signals.append):
        try:
            while not signals and ((waiting := [one for one in waiting if one.error is None]) or running):
                ready = [one for one in waiting if all(earlier.error is not None for earlier in one.after)]
                require(ready or running, f"The {title.lower()}'s configs start from each other in a circle.")
                for command in ready[: len(free)]:
                    is_alone = command.spreads and len(ready) == 1 and not running
                    threads = sum(slot.threads for slot in slots) if is_alone else free[0].threads
                    running.append(_Process(command, free.pop(0), threads))
                    waiting.remove(command)
                ended = wait([one.process.sentinel for one in running], POLL_SECONDS)
                for one in [one for one in running if one.process.sentinel in ended and not signals]:
                    running.remove(one)
                    free.append(one.slot)
                    one.command.error = one.outcome()
                    on_end(one.command)
                bar.set_postfix_str(", ".join(f"{one.command.name} {one.share.value:.0%}" for one in running), False)
                bar.update(sum(command.error is not None for command in commands) - bar.n)
        finally:
            for one in running:
                one.process.terminate()  # After a Ctrl-C, which they have had too, a second would not let them save.
            for one in running:
                one.outcome()
    for number in signals:
        raise Interrupted(f"Stopped by {signal.Signals(number).name}. The same command goes on from here.", number)


class _Process:
    def __init__(self, command: Command, slot: Slot, threads: int) -> None:
        self.command, self.slot, file = command, slot, command.log_file
        self._log_start = file.stat().st_size if file and file.exists() else 0
        context = fork_server.started()
        self.share = context.RawValue("d")  # of its work that is done
        given = command.arguments, Slot(slot.gpus, threads), file, dict(os.environ), self.share
        self.process = context.Process(target=_execute, args=given)
        # The new process would run the caller's script again, and with it the call that started that process.
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            self.process.start()
        finally:
            sys.modules["__main__"] = script

    def outcome(self) -> str:
        """Waits for its end, passes on its warnings, and returns what went wrong, if anything."""
        self.process.join()
        name, file, status = self.command.arguments[0], self.command.log_file, self.process.exitcode
        output = file.read_bytes()[self._log_start :] if file and file.exists() else b""
        lines = output.decode(errors="replace").strip().splitlines()
        for line in lines:
            if line.startswith(WARNING):
                log.warning(line.removeprefix(WARNING))
        if status <= 0:
            return f"{name} was killed by {signal.Signals(-status).name}" if status else ""
        return lines[-1].removeprefix("error: ") if lines else f"{name} exited with {status}"


def _execute(arguments: list[str], slot: Slot, file: Path | None, environment: Mapping[str, str], share: Any) -> None:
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
            print(f"$ {shlex.join(arguments)}", file=opened, flush=True)
            for stream in (1, 2):
                os.dup2(opened.fileno(), stream)
    # As `python -m lit_dlm`, which is then how Lightning starts a run's other ranks.
    sys.argv[1:] = arguments
    runpy.run_module("lit_dlm", run_name="__main__", alter_sys=True)
