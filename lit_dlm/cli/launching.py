"""Connecting a job's processes before any of them touches a file, so that rank 0 can decide for all."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy

from lit_dlm import ranks
from lit_dlm.errors import Interrupted, SharedError, UserError, require
from lit_dlm.training.fsdp import FSDP

EXIT_SECONDS = 60


def launched_by_another() -> bool:
    """Whether torchrun or srun has started several processes."""
    return any(int(os.environ.get(name, 1)) > 1 for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))


@contextmanager
def connected(trainer: Trainer) -> Iterator[None]:
    """Start the other ranks unless torchrun or srun has, and on the way out see them end."""
    strategy: Any = trainer.strategy
    if trainer.world_size == 1:
        yield
        return
    require(
        isinstance(strategy, FSDP) or (isinstance(strategy, DDPStrategy) and strategy._start_method == "popen"),
        "With several devices, trainer.strategy must be ddp or lit_dlm.FSDP (--config configs/trainer/fsdp.yaml).",
    )
    try:
        strategy.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)
    except ValueError as error:
        raise UserError(f"trainer.devices and trainer.num_nodes do not match the job. {error}") from error
    launcher, all_end = strategy.launcher, False
    try:
        launcher.launch(strategy.setup_environment) if launcher else strategy.setup_environment()
        yield
        all_end = True
    except (SharedError, Interrupted):
        all_end = True
        raise
    finally:
        _reap(launcher.procs if launcher else [], EXIT_SECONDS if all_end else 0)


def hold_on_first_rank(stack: ExitStack, lock: Any) -> None:
    ranks.on_first(lambda: stack.enter_context(lock))


def _reap(watched: list[subprocess.Popen[bytes]], seconds: float) -> None:
    children = watched.copy()
    # Lightning kills this process when one in its list exits with an error, and our exit status would be lost.
    watched.clear()
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(seconds)
        child.kill()
