"""The SLURM script, on stand-ins for `srun` and `scontrol`."""

import os
import signal
import subprocess

import pytest

from tests.tiny import ROOT


@pytest.mark.parametrize(
    ("status", "requeued"),
    [(0, False), (1, False), (2, False), (128 + signal.SIGTERM, False), (137, False), (128 + signal.SIGUSR1, True)],
)
def test_the_job_requeues_itself_after_its_time_limit_and_after_nothing_else(tmp_path, status, requeued):
    for name, exit_status in (("srun", status), ("scontrol", 0)):
        (tmp_path / name).write_text(f'#!/bin/sh\necho "{name} $@"\nexit {exit_status}\n')
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "77", "SLURM_JOB_NUM_NODES": "16", "SLURM_NTASKS_PER_NODE": "8"}
    done = subprocess.run(
        ["bash", ROOT / "scripts/train.slurm", "--config", "mine.yaml"],
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}", **job},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status
    assert "fit --config mine.yaml --config configs/trainer/fsdp.yaml --trainer.num_nodes 16" in done.stdout
    assert ("scontrol requeue 77" in done.stdout) == requeued
