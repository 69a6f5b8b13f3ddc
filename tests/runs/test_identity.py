"""When a run has finished, and when a command is another experiment."""

import json
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.callbacks import Timer

from lit_dlm.callbacks import Ablation
from lit_dlm.runs.sweeping.file import Setting
from lit_dlm.runs.sweeping.points import plan_points
from tests.cli.shell import run, weights
from tests.training.scripts import assert_same_weights

STOPPING = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/loss", "patience": 1, "min_delta": 100}}


class Periodic(Ablation):
    def __init__(self, period: int = 1, problems: int = 4):
        super().__init__("optimizer.min_lr_ratio", value=0.5, problems=problems)
        self._every = period


def with_callback(callback, **trainer):
    Path("more.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks": [callback], **trainer}}))
    return "fit -c lab/ar.yaml -c more.yaml"


def periodic(**init_args):
    return with_callback({"class_path": f"{__name__}.Periodic", "init_args": init_args})


def said(command, capsys):
    capsys.readouterr()
    run(command)
    return capsys.readouterr().err


def edit_record(change):
    file = Path("runs/lab-ar/run.json")
    change(record := json.loads(file.read_text()))
    file.write_text(json.dumps(record))


@pytest.mark.parametrize("as_first_released", [False, True])
def test_a_run_that_stopped_early_has_finished(as_first_released, capsys):
    command = with_callback(STOPPING, val_check_interval=1, max_steps=6)
    assert "stopped early, at step 2 of 6" in said(command, capsys)
    if as_first_released:
        edit_record(lambda record: record.pop("stopped_at"))
    before = weights("runs/lab-ar")
    assert "has finished, at step 2, where a callback stopped it" in said(command, capsys)
    assert_same_weights(weights("runs/lab-ar"), before)


def test_a_run_that_ran_out_of_time_goes_on(capsys, monkeypatch):
    monkeypatch.setattr(Timer, "on_train_batch_start", lambda timer, *_: setattr(timer, "_offset", 10**6))
    assert "stopped early, at step 1 of 4" in said("fit -c lab/ar.yaml --trainer.max_time 00:01:00:00", capsys)
    assert "Resuming runs/lab-ar from step 1" in said("fit -c lab/ar.yaml", capsys)


def test_a_parent_that_was_finished_sooner_is_not_trained_on(capsys):
    run("fit -c lab/ar.yaml --trainer.max_steps 2")
    before = weights("runs/lab-ar")
    assert "finished at step 2 and is used as it is" in said("fit -c lab/dlm.yaml", capsys)
    assert_same_weights(weights("runs/lab-ar"), before)


@pytest.mark.parametrize("as_first_released", [False, True])
def test_an_outside_ablations_arguments_are_part_of_the_experiment(as_first_released, capsys):
    def forget(record):
        experiment = record["experiment"]
        record["experiment"] = {
            key: experiment[key] for key in experiment if "Periodic" not in f"{key}{experiment[key]}"
        }

    run(periodic(period=1))
    if as_first_released:
        edit_record(forget)
    assert "runs/lab-ar has finished" in said(periodic(period=1, problems=2), capsys)
    assert "another Periodic.period (1, now 2), so this one is in runs/lab-ar-2" in said(periodic(period=2), capsys)


@pytest.mark.parametrize(
    ("config", "name"),
    [("sigma", "SigmaContinuous-626e9a6f"), ("pdd", "PDDStudent-a47dde04"), ("dlite", "DLiteDrafter-20802bb4")],
)
def test_a_sweep_names_its_runs_as_the_first_release_did(config, name):
    [point] = plan_points([Setting({}, (f"--config=tiny/{config}",), ())], [0], Path())
    assert point.folder.name == f"{name}-seed0"
