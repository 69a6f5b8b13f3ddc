"""SIGKILL at random moments, on two ranks under FSDP. LIT_DLM_KILLS=24 tries that many for each method."""

import json
import os
import random
import signal
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.cli.lab import METHODS
from tests.cli.shell import curve, events, weights
from tests.ranks import probes
from tests.ranks.forked import FSDP, running, succeeded

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("forked")]

KILLS = int(os.environ.get("LIT_DLM_KILLS", 0))
# A checkpoint is copied, then written in the background, and committed later.
SAVING = ("checkpoint", "writing", "commit")
PHASES = (*SAVING, "model", "step", "start", "writing", "commit", "model", "validation", "step")
ORDER = {"validation": 1, "model": 2}  # a run gets to these only at its end
FEW = {"ar": ["model"], "dlm": ["checkpoint"], "sigma": ["step"], "pdd": ["writing"], "dlite": ["commit"]}


def moments(method, lines):
    chance = random.Random(f"{method} {os.environ.get('LIT_DLM_KILL_SEED', 0)}")
    found = []
    for phase in [PHASES[index % len(PHASES)] for index in range(KILLS)] or FEW[method]:
        # Rank 0 writes more, and would finish saving the model without the other.
        victim = 0 if phase == "model" else chance.choice((0, 0, 1))
        skipped = chance.randrange(3) if phase in ("step", *SAVING) else 0
        # A delay lands inside a library's call.
        delay = chance.choice((0, chance.uniform(0, 0.002)))
        found.append((victim, phase, skipped, chance.randrange(lines[victim][phase]), delay, chance.random() < 0.5))
    # The last lines of the model's save finish the run.
    return sorted(found, key=lambda m: (ORDER.get(m[1], 0), m[3] if m[1] == "model" else 0))


def listing(run):
    names = (str(path.relative_to(run)) for path in Path(run).rglob("*") if path.parent.name != "tensorboard")
    return sorted(name.replace(name.partition("shards-")[2][:8], "") for name in names)


@pytest.mark.parametrize("method", METHODS)
def test_a_killed_run_ends_with_the_weights_and_files_of_one_that_was_left_alone(lab, method):
    flags = f"--data.batch_size 9 --trainer.max_steps {max(4, KILLS)} --checkpoint_minutes 0 {FSDP}"
    alone, run = f"{method}-alone", f"{method}-killed"
    fit = f"fit --config lab/{method}.yaml {flags} --trainer.default_root_dir"
    succeeded(f"{fit} {alone}", 2, probe=probes.survey)
    lines = [json.loads(Path(f"lines-{rank}.json").read_text()) for rank in range(2)]
    kills = Counter()
    for victim, phase, *moment, all_ranks in moments(method, lines):
        with running(f"{fit} {run}", 2, partial(probes.killed, victim, phase, *moment)) as job:
            job.ranks[victim].join(120)
            if all_ranks:
                job.kill()
            job.wait()
        if job.statuses[victim] == -signal.SIGKILL:
            kills[phase, "all" if all_ranks else "one"] += 1
        assert all("Another rank has ended" in error for error in job.errors), job.output
        assert set(job.statuses) <= {0, 2, -signal.SIGKILL}, job.output
        assert len(list(Path(run).glob("checkpoints/*.shards-*"))) <= 2
    succeeded(f"{fit} {run}", 2)
    print(method, kills.total(), sorted(kills.items()))
    assert kills.total() >= max(1, 0.8 * KILLS)
    torch.testing.assert_close(weights(run), weights(alone), rtol=0, atol=0)
    assert curve(run, "train/loss") == curve(alone, "train/loss")
    assert sorted(events(run).Tags()["scalars"]) == sorted(events(alone).Tags()["scalars"])
    assert listing(run) == listing(alone)
