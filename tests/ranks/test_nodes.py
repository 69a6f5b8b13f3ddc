"""Nodes that share no folder, as processes on one machine."""

from functools import partial
from pathlib import Path

import pytest
import torch

from tests.cli.lab import build_lab
from tests.cli.shell import curve, weights
from tests.ranks import probes
from tests.ranks.forked import FSDP, Job, succeeded
from tests.tiny import read_rows, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("forked")]

FIT = "fit --config lab/ar.yaml --trainer.default_root_dir"
NODES = "--trainer.num_nodes 2 --trainer.devices 1"


@pytest.fixture(autouse=True)
def nodes(tmp_path, monkeypatch):
    monkeypatch.chdir(build_lab(tmp_path))
    for name in ("node0", "node1"):
        Path(name).mkdir()
        build_lab(Path(name))


@pytest.mark.parametrize("strategy", ["", "--config trainer/fsdp"])
def test_two_nodes_train_as_one_process(strategy):
    succeeded(f"{FIT} one")
    succeeded(f"{FIT} two {strategy} {NODES}", 2, probe=probes.on_its_own_node)
    assert curve("node0/two", "train/loss") == pytest.approx(curve("one", "train/loss"), rel=1e-5)
    torch.testing.assert_close(weights("node0/two"), weights("one"), atol=1e-4, rtol=0)
    assert list(Path("node1/cache").iterdir())
    further = Job(f"{FIT} two {strategy} {NODES} --trainer.max_steps 5", 2, probes.on_its_own_node).wait()
    assert "every node has to see two/checkpoints/last.ckpt" in further.errors[0]


def test_a_node_with_other_data_is_named():
    write_rows(Path("node1/train.jsonl"), read_rows("train.jsonl")[1:])
    job = Job(f"{FIT} two {NODES}", 2, probes.on_its_own_node).wait()
    assert job.statuses == [2, 2]
    assert "The data of rank 1 is not that of rank 0" in job.errors[0]


def test_the_timeout_holds_in_the_groups_of_a_mesh():
    flags = f"{FSDP} --trainer.strategy.shard_size 1 --trainer.strategy.timeout_minutes 0.15"
    job = Job(f"{FIT} late {flags}", 2, partial(probes.late, 1, 100))
    job.ranks[0].join(60)
    status = job.ranks[0].exitcode
    job.kill()
    assert status not in (None, 0)


@pytest.mark.parametrize("strategy", ["--trainer.devices 2", FSDP])
def test_muon_takes_the_steps_of_one_process(strategy):
    muon = "--model.optimizer Muon"
    succeeded(f"{FIT} one {muon}")
    succeeded(f"{FIT} two {muon} {strategy}", 2)
    assert curve("two", "train/loss") == pytest.approx(curve("one", "train/loss"), rel=1e-3)
