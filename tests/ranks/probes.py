"""What may happen to a forked rank. Each probe takes the rank last, and lasts as long as its process."""

import ctypes
import errno
import inspect
import json
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from functools import partial, wraps
from pathlib import Path
from pkgutil import resolve_name

import lit_dlm
from lit_dlm.storage import checkpoints, saving

#: The function with which each phase of a run begins.
PHASES = {
    "fit_in_run_folder": "start",
    "TrainerHooks.training_step": "step",
    "Save.__init__": "checkpoint",
    "Save._write": "writing",
    "Save.finish": "commit",
    "LastCheckpoint._stop_if": "between",
    "TrainerHooks.on_validation_epoch_start": "validation",
    "Method.save": "model",
}


def survey(rank):
    """Writes how many of our lines each phase has, at the least, to `lines-<rank>.json`."""
    phases = _trace(lambda *_: None)

    def write():
        least = {name: min(len(lines) for other, lines in phases if other == name) for name, _ in phases}
        Path(f"lines-{rank}.json").write_text(json.dumps(least))

    _around("lit_dlm.methods.base:Method.save", after=write)


def killed(victim, phase, skipped, line, delay, rank):
    """SIGKILL in this phase, after `skipped` whole ones: `delay` seconds after it reaches its line of this number."""

    def check(now, phases):
        if now[0] == phase and len(now[1]) > line and sum(name == phase for name, _ in phases) > skipped:
            sys.settrace(None)
            kill = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
            kill.start() if delay else kill.run()

    if rank == victim:
        _trace(check)


def signalled(victim, number, where, call, rank):
    """The victim's process group, so any child too, gets a signal before this call of a function."""
    multiprocessing.set_start_method("forkserver", force=True)  # Python 3.14's default

    def send():
        if (sender := os.fork()) == 0:  # a worker heeds its own parent
            signal.signal(number, signal.SIG_IGN)  # or this copy of the rank would run its handlers too
            os.killpg(0, number)
            os._exit(0)
        os.waitpid(sender, 0)
        time.sleep(0.3)  # for a worker to die of it, if it would

    if rank == victim:
        _around(where, before=send, call=call)


def on_its_own_node(rank):
    """With its own working folder and token cache."""
    os.chdir(f"node{rank}")
    os.environ.update(LIT_DLM_CACHE=str(Path("cache").absolute()), LOCAL_RANK="0", NODE_RANK=str(rank))


def late(victim, seconds, rank):
    if rank == victim:
        _around("lit_dlm.methods.hooks:TrainerHooks.training_step", before=lambda: time.sleep(seconds))


def paused(rank):
    """Before its second step the job makes the file `paused`, and waits until that is gone."""

    def wait():
        Path("paused").touch()
        while Path("paused").exists():
            time.sleep(0.05)

    if rank == 0:
        _around("lit_dlm.methods.hooks:TrainerHooks.training_step", before=wait, call=2)


def an_hour_ahead(victim, batch, rank):
    """At this training batch, an hour has passed for the victim alone."""
    now = time.monotonic
    if rank == victim:
        jump = partial(setattr, time, "monotonic", lambda: now() + 3600)
        _around("lit_dlm.methods.hooks:TrainerHooks.training_step", before=jump, call=batch)


def files_limited(size, where, rank):
    """From the first call of this function, no file can grow beyond this size."""
    _around(where, before=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)))


def no_room_for_shard(victim, rank):
    def save_file(tensors, file):
        file.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if rank == victim:
        saving.save_file = save_file


def no_room_for_index(rank):
    def save(checkpoint, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    checkpoints.torch.save = save


def no_room_for_a_step(rank):
    """During the second step, files take only a few bytes beyond the log's present size."""
    where, limits = "lit_dlm.methods.hooks:TrainerHooks.training_step", resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill():
        size = max(file.stat().st_size for file in Path().glob("*/tensorboard/events*") if "logged" in str(file))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + 10, limits[1]))

    if rank == 0:
        _around(where, before=fill, call=2)
        _around(where, before=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits), call=3)


def unprivileged(rank):
    """Root gives up its capabilities, so that permissions hold for it too."""
    if os.geteuid() == 0:
        header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, nothing) == 0


def _around(where, *, before=lambda: None, after=lambda: None, call=1):
    owner, _, name = where.rpartition(".")
    function, calls = resolve_name(where), []

    @wraps(function)
    def wrapper(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            before()
        result = function(*args, **kwargs)
        if len(calls) == call:
            after()
        return result

    wrapper.__signature__ = inspect.signature(function)  # by which Lightning chooses a hook's arguments
    setattr(resolve_name(owner), name, wrapper)


def _trace(on_line):
    """Keeps a list of the phases so far, each with the set of our lines that it has reached. Each thread is in one."""
    phases, ours, own = [], lit_dlm.__path__[0], threading.local()

    def in_function(frame, event, _):
        if phase := getattr(own, "phase", None):
            phase[1].add((frame.f_code, frame.f_lineno))
            on_line(phase, phases)
        return in_function

    def on_call(frame, event, _):
        if not frame.f_code.co_filename.startswith(ours):
            return None
        if phase := PHASES.get(frame.f_code.co_qualname):
            own.phase = phase, set()
            phases.append(own.phase)
        return in_function

    sys.settrace(on_call)
    threading.settrace(on_call)
    return phases
