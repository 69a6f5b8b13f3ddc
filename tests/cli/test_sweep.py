import json
import os
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import torch
import yaml
from filelock import FileLock
from scipy.stats import ttest_rel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lit_dlm
from lit_dlm.analysis import read_run, read_sweep
from lit_dlm.config.files import read_config
from lit_dlm.runs.processes.pool import make_slots
from lit_dlm.runs.sweeping import running
from lit_dlm.runs.sweeping.file import Sweep
from tests.cli.shell import curve, figures_of, refused, run
from tests.tiny import ROOT, read_rows, write_rows

GRID = {"model.block_size": [2, 4], "model.sampler.threshold": [0, 1]}


def sweep_file(name="study", **content):
    Path(f"{name}.yaml").write_text(yaml.safe_dump({"base": "lab/dlm.yaml", "grid": GRID, **content}, sort_keys=False))
    return f"sweep --config {name}.yaml"


def saved_at():
    return {path: path.stat().st_mtime_ns for path in Path("runs/sweeps/points").glob("*/[mt][oe][ds]*/**/*.json")}


@pytest.mark.slow
def test_a_sweep_trains_once_for_each_training_and_reports_what_the_commands_give_alone(capsys):
    command = sweep_file(seeds=[0, 1], measures=["tpf", "val/bound"])
    run(f"{command} --jobs 2")
    assert len(list(Path("runs/sweeps/points").glob("*-seed*"))) == 4
    board, *flags = shlex.split(capsys.readouterr().err.splitlines()[-1].removeprefix("Next: "))
    assert (Path(shutil.which(board)).name, flags) == ("tensorboard", ["--logdir", "runs/sweeps"])
    alone = []
    for seed in (0, 1):
        run(
            f"fit --config lab/dlm.yaml --model.block_size 2 --seed_everything {seed} --trainer.default_root_dir {seed}"
        )
        alone.append(curve(seed, "val/bound")[4])
    tpf = figures_of(["test", "--ckpt_path=1", "--model.sampler.threshold=0"])["test/tpf"]

    results = read_sweep("study")
    assert list(results.rows["seed"]) == [0, 1] * 4
    assert results.rows["tpf"][1] == pytest.approx(tpf, rel=1e-5)
    first = results.summary().iloc[0]
    assert (first["model.block_size"], first["model.sampler.threshold"], first["seeds"]) == ("2", "0", 2)
    mean, error = statistics.mean(alone), statistics.stdev(alone) / 2**0.5
    assert (first["val/bound"], first["val/bound se"]) == pytest.approx((mean, error), abs=1e-4)
    assert f"{mean:.2f} ± {error:.2f}" in Path("runs/sweeps/study/table.md").read_text()
    # The second block size against the first, under the same threshold and seeds.
    by_size = results.rows[results.rows["model.sampler.threshold"] == "0"].groupby("model.block_size")["val/bound"]
    baseline, arm = (list(values) for _, values in by_size)
    found = results.differences.set_index("measure", append=True).loc["4", "0", "val/bound"]
    assert (found["low"], found["high"]) == pytest.approx(
        tuple(ttest_rel(arm, baseline).confidence_interval()), abs=1e-3
    )
    assert (found["changed"], found["questions"]) == ("model.block_size", 0)
    assert results.differences["questions"].max() > 0
    assert results.verdicts() in Path("runs/sweeps/study/table.md").read_text()
    assert Path("runs/sweeps/study/figure.png").read_bytes().startswith(b"\x89PNG")
    hparams = EventAccumulator("runs/sweeps/study/hparams/001").Reload()
    assert hparams.PluginTagToContent("hparams")
    assert hparams.Scalars("sweep/tpf")[0].value == pytest.approx(tpf)
    assert dict(read_run("0")["train/loss"]) == curve(0, "train/loss")

    before = saved_at()
    assert len(before) > 8
    run(f"{sweep_file('other', grid={'model.sampler.threshold': [0]})} --model.block_size 2")
    assert saved_at() == before


@pytest.mark.slow
def test_a_failed_run_is_reported_and_the_others_go_on(capsys):
    grid = {"rate": {"=huge": {"model.optimizer.learning_rate": 1e30}, "fine": {}}}
    assert "1 of 2 results are missing" in refused(sweep_file(grid=grid), capsys)
    failed, fine = read_sweep("study").rows.to_dict("records")
    assert (failed["rate"], fine["error"]) == ("=huge", "")
    assert "is not finite" in failed["error"]
    assert fine["tpf"] > 0
    assert "\n'=huge," in Path("runs/sweeps/study/results.csv").read_text()


@pytest.mark.slow
def test_one_point_runs_alone_on_another_base_and_on_two_ranks(capsys):
    command = f"{sweep_file(base='nowhere.yaml')} --base lab/dlm.yaml --trainer.devices 2"
    run(f"{command} --list")
    listed = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert len(listed) == 2
    run(f"{command} --point 1")
    assert [str(path) for path in Path("runs/sweeps/points").glob("*-seed*")] == listed[1:]
    assert json.loads(Path(listed[1], "model/lit_dlm.json").read_text())["method"]["init_args"]["block_size"] == 4
    assert len(list(Path(listed[1]).glob("tests/*/results.json"))) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"grid": {"model.block_size": [4, 0]}}, "At model.block_size 0: block_size must be at least 1"),
        ({"grid": {"model.block_sise": [4]}}, "block_sise"),
        ({"grid": {"model.sampler.threshold": [0.5, 7]}}, "At model.sampler.threshold 7: threshold must be between"),
        ({"grid": {"data.test": ["prompts.jsonl", "gone.jsonl"]}}, "gone.jsonl"),
        ({"grid": {"test.data.batch_size": [1, 0]}}, "data.batch_size must be at least 1"),
        ({"grid": {"seed_everything": [1, 2]}}, "use seeds"),
        ({"grid": {"model.block_size": [4, 4]}}, "a value twice"),
        ({"grid": {"data.test": ["lab/ar.yaml"]}}, "lab/ar.yaml"),
        ({"baseline": {"model.block_size": 8}}, "has no value 8. It has: 2, 4"),
        ({"baseline": {"block_size": 2}}, "which is no axis"),
        ({"baseline": {"model.block_size": 2, "model.sampler.threshold": 0}}, "so that one thing varies"),
        ({"seed": [1]}, "Did you mean seeds?"),
        ({"seeds": 3}, "such as [0, 1, 2]"),
        ({"figure": {"x": "threshold"}}, "choose from model.block_size, model.sampler.threshold"),
    ],
)
def test_a_mistake_at_any_point_is_found_before_anything_trains(content, cause, capsys):
    assert cause in refused(sweep_file(**content), capsys)
    assert not list(Path().glob("runs/**/tensorboard"))


@pytest.mark.slow
def test_tests_read_their_data_as_the_base_says_and_a_runs_warning_is_passed_on(capsys):
    Path("own.csv").write_text("q,answer,solution\n" + "".join(f"Ann has {n},wrong,#### {n}\n" for n in range(9)))
    fixed = {"data.train": "own.csv", "data.test": "own.csv", "data.fields": {"prompt": "q", "answer": "solution"}}
    Path("two.yaml").write_text("data: {limit: 2}")
    run(sweep_file(base=["lab/ar.yaml", "two.yaml"], set=fixed, grid={"trainer.max_time": ["00:00:00:00"]}))
    assert "warning: Training stopped early" in capsys.readouterr().err
    [results] = Path("runs/sweeps/points").glob("*/tests/*/results.json")
    assert len(json.loads(results.read_text())["examples"]) == 2


@pytest.mark.slow
def test_a_killed_sweep_takes_its_runs_with_it():
    command = sweep_file(base="lab/ar.yaml", grid={"trainer.max_steps": [10**6]})
    sweep = subprocess.Popen([sys.executable, ROOT / "main.py", *command.split()])
    while not (logs := list(Path().glob("runs/sweeps/points/*/tensorboard"))):
        assert sweep.poll() is None
        time.sleep(0.2)
    sweep.kill()
    sweep.wait()
    with FileLock(logs[0].parent / ".lock", timeout=60) as lock:
        assert lock.is_locked


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["the fork server imports", "a test draws its bar"])
def test_ctrl_c_ends_a_sweep_with_one_line(moment):
    # This stands in for a library that only the server imports, and holds it there.
    Path("held").mkdir()
    Path("held/peft.py").write_text("import time\nopen('importing', 'w').close()\ntime.sleep(3)\nraise ImportError")
    write_rows(Path("many.jsonl"), read_rows("train.jsonl") * 500)
    command = sweep_file(base="lab/ar.yaml", grid={"test.data.test": ["many.jsonl"]})
    importing = moment == "the fork server imports"

    def has_come():
        logs = Path().glob("runs/sweeps/points/*/sweep.log")
        return Path("importing").exists() if importing else any("prompt/s" in log.read_text() for log in logs)

    sweep = subprocess.Popen(
        [sys.executable, ROOT / "main.py", *command.split()],
        env=os.environ | ({"PYTHONPATH": "held"} if importing else {}),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell has its background jobs ignore it
    )
    while not has_come():
        assert sweep.poll() is None, sweep.stderr.read()
        time.sleep(0.1)
    os.killpg(sweep.pid, signal.SIGINT)
    errors = sweep.communicate()[1]
    assert sweep.returncode == 128 + signal.SIGINT
    assert "Traceback" not in errors
    assert errors.splitlines()[-1].startswith("Stopped")


SCRIPT = """
import lit_dlm
print("started", file=open("starts", "a"), flush=True)
results = lit_dlm.sweep("study.yaml", seeds=[3], overrides={"trainer.max_steps": 2})
results.rows.to_json("rows.json", orient="records")
"""


@pytest.mark.slow
@pytest.mark.parametrize("caller", ["script", "notebook"])
def test_python_with_no_main_guard_makes_the_folders_of_the_command(caller):
    command = sweep_file(base="lab/ar.yaml", grid={"model.sampler.max_new_tokens": [1, 2]})
    if caller == "script":
        Path("script.py").write_text(SCRIPT)
        subprocess.run([sys.executable, "script.py"], check=True, timeout=300)
    else:
        nbclient.execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SCRIPT)]), timeout=300)
    assert Path("starts").read_text() == "started\n"
    rows = json.loads(Path("rows.json").read_text())
    assert [(row["seed"], row["error"]) for row in rows] == [(3, "")] * 2
    assert rows[0]["new_tokens"] == 1
    before = saved_at(), set(Path("runs/sweeps").iterdir())
    run(f"{command} --seeds [3] --trainer.max_steps 2")
    assert (saved_at(), set(Path("runs/sweeps").iterdir())) == before


def test_a_dict_of_pythons_own_values_has_the_points_of_the_file(monkeypatch):
    def note(title, commands, *_):
        started.append([command.arguments for command in commands])
        sys.exit()

    started = []
    monkeypatch.setattr(running, "run_all", note)
    content = {"base": Path("lab/ar.yaml"), "seeds": range(2), "grid": {"data.batch_size": np.array([2, 3])}}
    with pytest.raises(SystemExit):
        lit_dlm.sweep(content, seeds=(0, 1), jobs=1)
    with pytest.raises(SystemExit):
        run(sweep_file(base="lab/ar.yaml", seeds=[0, 1], grid={"data.batch_size": [2, 3]}))
    assert len(started[0]) == 8
    assert started[0] == started[1]


@pytest.mark.parametrize(
    ("value", "cause"), [(lit_dlm.Sampler(), "not a Sampler"), ("__main__.Mine", "Put it in a module")]
)
def test_what_no_other_process_could_build_is_refused(value, cause):
    with pytest.raises(lit_dlm.UserError, match=cause):
        lit_dlm.sweep({"base": "lab/ar.yaml", "grid": {"model.sampler": [value]}})


def test_another_base_has_to_replace_every_model_of_the_study(capsys):
    command = "sweep --config sweeps/warm_start --base lab/sigma.yaml --list"
    assert "add --base tiny/block_dlm_study=CONFIG" in refused(command, capsys)
    sweep = Sweep.parse(read_config(ROOT / "configs/sweeps/frozen_geometry.yaml"), "")
    first = next(sweep.settings({"tiny/sigma_study": "lab/sigma.yaml"}, {}))
    assert first.training[:2] == ("--config=lab/sigma.yaml", "--model.backbone=lab/sigma.yaml")


def test_a_warning_of_every_points_check_is_given_once(capsys, monkeypatch):
    write_rows(Path("gaps.jsonl"), [*read_rows("train.jsonl"), {"question": "Ann has 1", "answer": ""}])
    monkeypatch.setattr(running, "run_all", lambda *_, **__: sys.exit())
    with pytest.raises(SystemExit):
        run(sweep_file(set={"data.train": "gaps.jsonl"}))
    assert capsys.readouterr().err.count("gaps.jsonl: 1 row(s) left out") == 1


def test_runs_are_spread_over_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1,0")
    assert [slot.gpus for slot in make_slots(None, 1)] == ["7", "5", "3", "1", "0"]
    assert [slot.gpus for slot in make_slots(3, 2)] == ["7,5", "3,1", "7,5"]
    assert [slot.gpus for slot in make_slots(None, 0)] == [None]


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/s[wt]*/*.yaml")), ids=lambda file: file.stem)
def test_the_shipped_results_are_those_of_the_shipped_sweep(file):
    sweep, shipped = Sweep.parse(read_config(file), file.stem), read_sweep(ROOT / "results" / file.stem)
    expected = [(*setting.labels.values(), seed) for setting in sweep.settings({}, {}) for seed in sweep.seeds]
    assert list(shipped.rows[[*sweep.grid, "seed"]].itertuples(index=False, name=None)) == expected
    assert not shipped.rows["error"].any()
    assert (shipped.title, shipped.measures, shipped.plot) == (sweep.title, sweep.measures, sweep.plot)


@pytest.mark.parametrize(("title", "shown"), [("", "mine"), ("title:", "mine"), ("title: 0", "0")])
def test_a_sweep_without_a_title_is_named_after_its_file(title, shown):
    file = yaml.safe_load(f"{title}\nbase: tiny/block_dlm\ngrid: {{model.block_size: [4, 8]}}")
    assert Sweep.parse(file, "mine").title == shown
