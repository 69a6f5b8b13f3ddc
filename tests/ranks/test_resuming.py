"""Stopping and going on, on the same ranks or on others, ends where an undisturbed run does."""

import json
import signal
from itertools import cycle
from pathlib import Path

import pytest
import torch

import lit_dlm
from tests.cli.lab import METHODS
from tests.cli.shell import curve, weights
from tests.ranks.worker import execute, job

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("resuming")]

WAYS = {"one": "", "ddp": "--trainer.devices 2", "fsdp": "--trainer.devices 2 --config trainer/fsdp"}
SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# An epoch is 3 steps. A drafter's teacher has steps 1 to 8, its warm-up 9 and 10, and its last stage the rest.
STOPS = (3, 8, 9, 13)
STEPS = 16


def fit(method, way, folder, *probes, steps=STEPS):
    flags = f"--data.batch_size 9 --trainer.accumulate_grad_batches 2 --trainer.max_steps {steps} {WAYS[way]}"
    return [f"fit --config lab/{method}.yaml {flags} --trainer.default_root_dir {folder}", *probes]


def stopped_often(method, way):
    folder = f"{method}-{way}-stopped"
    stops = zip(STOPS, cycle(SIGNALS))
    commands = {f"{folder}-{step}": fit(method, way, folder, f"signalled {int(n)} {step}") for step, n in stops}
    return {**commands, folder: fit(method, way, folder), f"{method}-{way}": fit(method, way, f"{method}-{way}")}


def on_one(commands):
    return {name: [execute(name, *entry)] for name, entry in commands.items()}


@pytest.fixture(scope="module")
def reports(lab):
    before, on_two, after = {}, {}, {}
    stop = f"signalled {int(signal.SIGTERM)}"
    for method in METHODS:
        before |= stopped_often(method, "one")
        on_two |= stopped_often(method, "fsdp") | stopped_often(method, "ddp")
        for commands, way, moved, probes in (
            (before, "one", "up", [f"{stop} 12"]),
            (on_two, "fsdp", "up", []),
            (on_two, "fsdp", "down", [f"{stop} 12"]),
            (after, "one", "down", []),
        ):
            commands[f"{method}-{moved}-{way}"] = fit(method, way, f"{method}-{moved}", *probes)
        on_two[f"{method}-kept"] = fit(method, "fsdp", f"{method}-kept", steps=3)
    for way, commands in (("one", before), ("ddp", on_two), ("fsdp", on_two)):
        commands[f"skip-{way}"] = fit("sigma", way, f"skip-{way}", "infinite_loss 4 4", steps=4)
        commands[f"skip-{way}-3"] = fit("sigma", way, f"skip-{way}-3", f"{stop} 3", steps=4)
        commands[f"diverge-{way}"] = fit("ar", way, f"diverge-{way}", "infinite_loss 2 99", steps=40)
    return on_one(before) | job(lab, on_two) | on_one(after)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("method", METHODS)
def test_a_signal_to_one_rank_saves_its_step_and_the_run_resumes_exactly(reports, method, way):
    folder = f"{method}-{way}-stopped"
    for step, number in zip(STOPS, cycle(SIGNALS)):
        report = reports[f"{folder}-{step}"]
        assert {rank["status"] for rank in report} == {128 + number}
        assert f"Stopped by {number.name}. Step {step} is saved" in report[0]["output"]
    assert f"from step {STOPS[-1]}." in reports[folder][0]["output"]
    torch.testing.assert_close(weights(folder), weights(f"{method}-{way}"), rtol=0, atol=0)
    assert curve(folder, "train/loss") == curve(f"{method}-{way}", "train/loss")


@pytest.mark.parametrize(("moved", "last"), [("up", "fsdp"), ("down", "one")])
@pytest.mark.parametrize("method", METHODS)
def test_a_checkpoint_resumes_on_another_number_of_ranks(reports, method, moved, last):
    assert "from step 12." in reports[f"{method}-{moved}-{last}"][0]["output"]
    # Had Adam lost its state, a step would be off by up to the rate, 0.003.
    ours, expected = weights(f"{method}-{moved}"), weights(f"{method}-one")
    assert torch.cat([(ours[name] - expected[name]).abs().flatten() for name in expected]).mean() < 1e-6
    assert curve(f"{method}-{moved}", "train/loss") == pytest.approx(curve(f"{method}-one", "train/loss"), rel=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_a_sharded_checkpoint_loads_on_one_cpu_and_only_the_last_shards_are_kept(reports, method):
    checkpoints = Path(f"{method}-kept/checkpoints")
    assert sorted(file.name for file in checkpoints.glob("*/*")) == ["00000.safetensors", "00001.safetensors"]
    loaded, saved = lit_dlm.load(checkpoints / "last.ckpt"), lit_dlm.load(f"{method}-kept/model")
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert len(list(Path(f"{method}-fsdp-stopped/checkpoints").iterdir())) == 2
    assert json.loads(Path(f"{method}-kept/model/lit_dlm.json").read_text())["method"]["class_path"].count(".") == 1


@pytest.mark.parametrize("way", WAYS)
def test_a_step_with_an_infinite_loss_on_one_rank_changes_no_weight(reports, way):
    assert "Step 4 is skipped" in reports[f"skip-{way}"][0]["output"]
    assert curve(f"skip-{way}", "train/skipped_in_a_row") == {4: 1}
    after, before = lit_dlm.load(f"skip-{way}"), lit_dlm.load(f"skip-{way}-3")
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("way", WAYS)
def test_a_run_of_skipped_steps_stops_every_rank(reports, way):
    report = reports[f"diverge-{way}"]
    assert {rank["status"] for rank in report} == {2}
    assert "error: The loss or gradient of steps 2 to 21 is not finite" in report[0]["output"]
    assert not Path(f"diverge-{way}/model").exists()
