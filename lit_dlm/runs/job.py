"""Connecting a job's processes before any of them touches a file, so that rank 0 can decide for all."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lit_dlm import ranks
from lit_dlm.errors import Interrupted, SharedError, UserError, require
from lit_dlm.training.distributed.fsdp import FSDP
from lit_dlm.training.distributed.signals import POLL_SECONDS, end_with
from lit_dlm.training.lightning_internals import start_other_ranks, starts_ranks_as_scripts

EXIT_SECONDS = 60
# How long this rank may take to notice by itself that another has ended. In NCCL or a rendezvous it never would.
NOTICE_SECONDS = 20
PARENT_VARIABLE = "LIT_DLM_PARENT"
MISMATCH = "trainer.devices and trainer.num_nodes do not match the job."
LOST_RANK = "Another rank has ended or cannot be reached. The same command resumes."
SIGNS_OF_A_LOST_RANK = (
    "closed by peer",
    "reset by peer",
    "Broken pipe",
    "remote process exited",
    "Connection was likely closed",
)

_children: list[subprocess.Popen[bytes]] = []


def launched_by_another() -> bool:
    """Whether torchrun or srun has started several processes."""
    return any(int(os.environ.get(name, 1)) > 1 for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))


@contextmanager
def job() -> Iterator[None]:
    """Around a whole command, which may train several runs on the same ranks. None that it starts outlives it."""
    if (parent := os.environ.pop(PARENT_VARIABLE, None)) and os.name == "posix":
        end_with(int(parent))
    all_end = False
    try:
        yield
        all_end = True
    except (SharedError, Interrupted):
        all_end = True
        raise
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # Lightning has made status 1 of it
            raise KeyboardInterrupt from None
        raise
    except MisconfigurationException as error:  # some of Lightning's settings are checked only when they are used
        raise UserError(str(error)) from error
    except RuntimeError as error:
        if ranks.count() > 1 and any(sign in str(error) for sign in SIGNS_OF_A_LOST_RANK):
            raise UserError(LOST_RANK) from error
        raise
    finally:
        _reap(EXIT_SECONDS if all_end else 0)


def connect(trainer: Trainer) -> None:
    """Meet the other ranks, and start them first unless torchrun, srun or an earlier run has."""
    strategy: Any = trainer.strategy
    wanted = trainer.num_devices * trainer.num_nodes
    require(
        isinstance(strategy, FSDP | SingleDeviceStrategy)
        or (isinstance(strategy, DDPStrategy) and starts_ranks_as_scripts(strategy)),
        "trainer.strategy must be auto, ddp or lit_dlm.FSDP (--config configs/trainer/fsdp.yaml).",
    )
    if wanted == trainer.world_size == 1:
        return
    require(wanted == trainer.world_size, f"{MISMATCH} They come to {wanted} processes, not {trainer.world_size}.")
    try:
        strategy.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)
    except ValueError as error:
        raise UserError(f"{MISMATCH} {error}") from error
    if not strategy.cluster_environment.creates_processes_externally:
        _start_children(strategy.launcher)
    strategy.launcher.launch(strategy.setup_environment) if strategy.launcher else strategy.setup_environment()


def hold_on_first_rank(stack: ExitStack, lock: Any) -> None:
    ranks.on_first(lambda: stack.enter_context(lock))


def _start_children(launcher: Any) -> None:
    os.environ[PARENT_VARIABLE] = str(os.getpid())
    try:
        start_other_ranks(launcher)
    finally:
        del os.environ[PARENT_VARIABLE]
        _children.extend(launcher.procs)
    threading.Thread(target=_watch_children, daemon=True).start()


def _watch_children() -> None:
    waited = 0.0
    while children := _children.copy():
        time.sleep(POLL_SECONDS)
        waited += POLL_SECONDS * any(child.poll() for child in children)
        if waited > NOTICE_SECONDS:
            print(f"error: {LOST_RANK}", file=sys.stderr, flush=True)
            _reap(0)
            os._exit(2)


def _reap(seconds: float) -> None:
    children = _children.copy()
    _children.clear()
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(seconds)
        child.kill()
        child.wait()
