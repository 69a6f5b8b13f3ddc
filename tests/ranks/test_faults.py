"""Each fault gives one line, on one process and on two ranks, and harms nothing that is stored."""

import os
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from lit_dlm.program import is_first_process
from lit_dlm.runs.folder import RunFolder
from tests.cli.lab import build_lab
from tests.cli.shell import curve, weights
from tests.ranks import probes
from tests.ranks.forked import FSDP, Job, running, succeeded
from tests.storage.damaging import zero_some

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("forked")]

HOOKS = "lit_dlm.methods.hooks:TrainerHooks"
SAVE = "lit_dlm.methods.base:Method.save"
SANITY_CHECK = "--trainer.num_sanity_val_steps 1 --trainer.default_root_dir fresh"
on_both = pytest.mark.parametrize("count", [1, 2])


def fit(count, folder="run", steps=4):
    flags = f"--trainer.max_steps {steps} --trainer.default_root_dir {folder} {FSDP * (count > 1)}"
    return f"fit --config lab/ar.yaml {flags}"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """By the number of ranks, a folder whose `run` has finished two steps."""
    folders = {count: build_lab(tmp_path_factory.mktemp("faults")) for count in (1, 2)}
    with pytest.MonkeyPatch.context() as patch:
        for count, folder in folders.items():
            patch.chdir(folder)
            patch.setenv("LIT_DLM_CACHE", str(tmp_path_factory.getbasetemp() / "tokens"))
            succeeded(fit(count, steps=2), count)
    return folders


@pytest.fixture
def run(finished, count, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished[count], tmp_path / "copy"))
    return Path("run")


def stored(run, *folders):
    paths = [path for folder in folders or ("model", "checkpoints") for path in (run / folder).rglob("*")]
    return {path: path.is_file() and path.read_bytes() for path in paths}


def refusal(command, count, probe=None):
    job = Job(command, count, probe).wait()
    assert job.statuses == [2] * count, job.output
    [line] = job.errors
    return line


@pytest.mark.parametrize(
    ("count", "probe", "message"),
    [
        (1, partial(probes.files_limited, 30_000, f"{HOOKS}.training_step"), "last.ckpt: File too large"),
        (2, partial(probes.files_limited, 30_000, f"{HOOKS}.training_step"), "last.ckpt: File too large"),
        (2, partial(probes.files_limited, 2_000, f"{HOOKS}.on_validation_epoch_end"), "File too large"),
        (2, partial(probes.no_room_for_shard, 1), "last.ckpt: No space left"),
        (2, probes.no_room_for_index, "last.ckpt: No space left"),
    ],
)
def test_a_full_disk_leaves_the_last_checkpoint_and_nothing_else(run, count, probe, message):
    before = stored(run)
    assert message in refusal(fit(count), count, probe)
    assert stored(run) == before


@on_both
def test_a_full_disk_leaves_the_old_model_and_the_same_command_then_saves_the_new_one(run, count):
    before = stored(run, "model")
    assert "Cannot write run/model" in refusal(fit(count), count, partial(probes.files_limited, 30_000, SAVE))
    assert stored(run, "model") == before
    assert not list(run.glob(".model*"))
    assert "from step 4" in succeeded(fit(count), count).output
    assert RunFolder(run).model_step == 4


@on_both
def test_a_disk_that_is_full_for_a_while_costs_only_entries_of_the_log(run, count):
    job = succeeded(fit(count, "logged"), count, probe=probes.no_room_for_a_step)
    assert job.output.count("warning: Cannot write logged/tensorboard") == 1
    assert list(curve("logged", "train/loss")) == [1, 3, 4]


@on_both
def test_a_read_only_run_can_be_found_finished_but_not_continued(run, count):
    before = stored(run, ".")
    for path in (run, *run.rglob("*")):
        path.chmod(0o555)
    assert "Cannot write run: Permission denied" in refusal(fit(count), count, probes.unprivileged)
    assert "Cannot write run" in refusal(fit(count, "run/inner"), count, probes.unprivileged)
    assert "has finished" in succeeded(fit(count, steps=2), count, probe=probes.unprivileged).output
    assert stored(run, ".") == before


@pytest.mark.parametrize(
    ("count", "resumed_on", "pattern", "size"),
    [
        (1, 1, "last.ckpt", 20_000),
        (1, 1, "last.ckpt", 0),
        (2, 2, "last.ckpt", 5_000),
        *((2, ranks, "*/00001.safetensors", size) for ranks in (1, 2) for size in (20_000, None, "zeroed")),
        *((count, count, "last.ckpt", "zeroed") for count in (1, 2)),
    ],
)
def test_a_damaged_checkpoint_is_named_and_left_as_it_is(run, resumed_on, pattern, size):
    [file] = run.glob(f"checkpoints/{pattern}")
    {None: Path.unlink, "zeroed": zero_some}.get(size, lambda file: os.truncate(file, size))(file)
    before = stored(run, ".")
    line = refusal(fit(resumed_on), resumed_on)
    assert "is not a whole lit-dlm checkpoint" in line
    assert str(file) in line
    assert stored(run, ".") == before


@on_both
def test_a_second_job_in_a_folder_is_refused_and_the_first_goes_on(run, count):
    with running(fit(count), count, probes.paused) as first:
        while not Path("paused").exists():
            assert first.ranks[0].is_alive()
            time.sleep(0.05)
        before = stored(run, ".")
        assert "Another process is training in run" in refusal(fit(count), count)
        assert "holds a run with another" in refusal(f"{fit(count)} --data.batch_size 4", count)
        assert stored(run, ".") == before
        Path("paused").unlink()
        assert first.wait().statuses == [0] * count


@pytest.mark.parametrize(
    ("count", "number", "where", "call", "flags", "said"),
    [
        (2, signal.SIGUSR1, f"{HOOKS}.validation_step", 1, SANITY_CHECK, "No step was taken"),
        (2, signal.SIGTERM, f"{HOOKS}.configure_model", 1, "", "Step 2 is saved"),
        (2, signal.SIGUSR1, SAVE, 1, "", "Step 4 is saved"),
        (2, signal.SIGTERM, f"{HOOKS}.training_step", 1, "--data.num_workers 2", "Step 3 is saved"),
        (1, signal.SIGUSR1, f"{HOOKS}.training_step", 1, "--data.num_workers 2", "Step 3 is saved"),
        (1, signal.SIGINT, f"{HOOKS}.training_step", 1, "--data.num_workers 2", "Step 3 is saved"),
    ],
)
def test_under_slurm_a_signal_to_one_task_ends_all_with_its_status(run, count, number, where, call, flags, said):
    probe = partial(probes.signalled, count - 1, number, where, call)
    job = Job(f"{fit(count)} {flags}", count, probe, slurm=True).wait()
    assert job.statuses == [128 + number] * count, job.output
    assert said in job.output
    assert not list(Path().rglob("hpc_ckpt*"))


@pytest.mark.parametrize("count", [2])
@pytest.mark.parametrize("strategy", [FSDP, "--trainer.devices 2"])
def test_a_last_validation_that_a_signal_cut_short_is_made_up(run, strategy):
    command = f"{fit(1, 'cut', steps=2)} {strategy}"
    probe = partial(probes.signalled, 1, signal.SIGTERM, f"{HOOKS}.validation_step", 1)
    assert Job(command, 2, probe).wait().statuses == [128 + signal.SIGTERM] * 2
    succeeded(command, 2)
    assert curve("cut", "val/loss") == pytest.approx(curve(run, "val/loss"), rel=1e-5)


@pytest.mark.parametrize("count", [2])
def test_validation_by_the_clock_comes_on_all_ranks_and_between_steps(run):
    flags = "--trainer.val_check_interval 00:01:00:00 --trainer.accumulate_grad_batches 2"
    succeeded(f"{fit(2, 'timed')} {flags}", 2, probe=partial(probes.an_hour_ahead, 1, 3))
    assert list(curve("timed", "val/loss")) == [2, 4]


@pytest.mark.parametrize("count", [1])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 130)])
def test_a_signal_does_not_pass_for_success_in_a_command_that_has_nothing_to_save(run, number, status):
    probe = partial(probes.signalled, 0, number, f"{HOOKS}.validation_step", 1)
    assert Job("validate --ckpt_path run", 1, probe).wait().statuses == [status]


@pytest.mark.parametrize("count", [2])
def test_an_earlier_run_trains_on_the_ranks_of_the_job_that_needs_it(run):
    succeeded(f"fit --config lab/dlm.yaml {FSDP}", 2, slurm=True)
    assert len(list(Path("runs").glob("**/*.safetensors"))) == 2 * 3  # two shards and a model for each run


@pytest.mark.parametrize("count", [1])
def test_devices_for_which_slurm_has_started_no_tasks_are_refused(run):
    assert "do not match the job" in Job(fit(2), 1, slurm=True).wait().errors[0]


@pytest.mark.parametrize("count", [2])
def test_what_killed_saves_left_is_removed_even_if_nothing_is_left_to_save(run):
    before, expected = stored(run, "checkpoints"), weights(run)
    shutil.copytree(next(run.glob("checkpoints/*.shards-*")), run / "checkpoints/last.ckpt.shards-older")
    shutil.copytree(run / "model", run / ".model.previous")
    succeeded(fit(1, steps=2))
    assert stored(run, "checkpoints") == before
    assert not list(run.glob(".model*"))
    torch.testing.assert_close(weights(run), expected, rtol=0, atol=0)


def test_a_run_that_was_killed_in_its_first_save_and_then_failed_to_start_keeps_its_folder(tmp_path):
    run = RunFolder.claim(tmp_path / "run", {"seed": 0}, named=True)
    run.checkpoint.parent.mkdir()
    run.give_up()
    assert RunFolder.claim(tmp_path / "run", {"seed": 0}, named=True) == run


def test_rank_0_of_torchrun_speaks_on_whichever_task_of_srun_it_is(monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "SLURM_PROCID": "3"}.items():
        monkeypatch.setenv(name, value)
    assert is_first_process()
