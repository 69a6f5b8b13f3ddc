"""Ranks that cost no imports, for tests that need a job to end: each is forked from one server."""

import gc
import multiprocessing
import os
import shlex
import signal
import socket
import sys
import tempfile
from contextlib import contextmanager
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from tests.tiny import ROOT

FSDP = "--trainer.devices 2 --config trainer/fsdp"
PATIENCE = 120
PRELOADED = [
    "lit_dlm.cli.commands.fit",
    "lit_dlm.console",
    *(f"lit_dlm.methods.{name}.module" for name in ("autoregressive", "block_dlm", "dlite", "pdd", "sigma")),
    "tests.ranks.probes",
    "torch.distributed.fsdp",
    "transformers.models.qwen3.modeling_qwen3",
]


class Job:
    """A command on `count` ranks. Each first calls `probe(rank)`, which must be picklable."""

    def __init__(self, command, count=1, probe=None, slurm=False):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        search_path = os.pathsep.join([str(ROOT), str(ROOT / "kernels")])
        with mock.patch.dict(os.environ, PYTHONPATH=search_path, OMP_NUM_THREADS="1"):
            forkserver.ensure_running()
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
        self._folder, self.ranks = tempfile.TemporaryDirectory(), []
        for rank in range(count):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count}
            if slurm:
                names = {"PROCID": rank, "LOCALID": rank, "NODEID": 0, "NNODES": 1, "JOB_ID": 77, "JOB_NAME": "job"}
                names |= dict.fromkeys(("NTASKS", "NTASKS_PER_NODE", "STEP_NUM_TASKS"), count)
                place = {f"SLURM_{name}": value for name, value in names.items()}
            environment = {**os.environ, **(meeting | place if count > 1 or slurm else {})}
            arguments = (command, rank, environment, Path(self._folder.name, str(rank)), probe)
            self.ranks.append(context.Process(target=_rank, args=arguments))
            self.ranks[-1].start()

    def wait(self):
        """Sets `statuses`, `output` and `errors`, the lines of the output that report one."""
        try:
            for rank in self.ranks:
                rank.join(PATIENCE)
            self.statuses = [rank.exitcode for rank in self.ranks]
        finally:
            self.kill()
        self.output = "".join(file.read_text() for file in sorted(Path(self._folder.name).iterdir()))
        self.errors = [line for line in self.output.splitlines() if line.startswith("error: ")]
        self._folder.cleanup()
        assert None not in self.statuses, f"The job hangs: {self.output}"
        assert "Traceback" not in self.output, self.output
        return self

    def kill(self):
        for rank in self.ranks:
            if rank.is_alive():
                rank.kill()


def succeeded(command, count=1, **options):
    job = Job(command, count, **options).wait()
    assert job.statuses == [0] * count, job.output
    return job


@contextmanager
def running(*arguments, **options):
    job = Job(*arguments, **options)
    try:
        yield job
    finally:
        job.kill()


def _rank(command, rank, environment, output, probe):
    from lit_dlm.cli import main

    gc.freeze()  # or a collection would copy all of the server's memory
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in environment.items()})
    with output.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if probe is not None:
        probe(rank)
    main(shlex.split(command))
