"""The benchmarks still run, on small shapes. No time is judged here."""

import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.measuring import Comparison, peak_megabytes, take_turns
from tests.tiny import ROOT


def test_contenders_take_turns_and_the_warm_up_is_left_out():
    figures = iter(range(1, 7))
    assert take_turns(2, {"a": figures.__next__, "b": figures.__next__}) == {"a": [3, 5], "b": [4, 6]}


def test_a_ratio_is_the_median_of_its_rounds_in_the_direction_of_its_target():
    samples = "work", "peer", "ms", [1, 2, 10], [3, 4, 10]
    assert (Comparison(*samples, at_least=2.1).ratio, Comparison(*samples, at_least=2.1).met) == (2, False)
    assert (Comparison(*samples, at_most=0.6).ratio, Comparison(*samples, at_most=0.6).met) == (0.5, True)


def test_the_peak_counts_what_is_alive_together():
    def work():
        kept = torch.empty(1_000_000)
        for _ in range(3):
            torch.empty(500_000)
        return kept

    assert peak_megabytes(work) == 6


@pytest.mark.slow
def test_the_cpu_suite_writes_its_report(tmp_path):
    flags = ["--model", "builtin:llama", "--prompts", "builtin:word_problems:test", "--output", tmp_path / "report"]
    subprocess.run([sys.executable, "-m", "benchmarks", "cpu", "--small", *flags], cwd=ROOT, check=True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (len(report["comparisons"]), report["environment"]["torch"]) == (17, torch.__version__)
    assert (tmp_path / "report.md").read_text().count("×") == 17


@pytest.mark.slow
def test_gpu_check_names_a_failed_test_and_still_measures(tmp_path):
    # It has to run where these are not installed.
    for name in ("datasets", "jsonargparse"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    (tmp_path / "test_bad.py").write_text("def test_bad():\n    assert False\n")
    tests = [
        tmp_path / "test_bad.py",
        "tests/gpu/test_training.py::test_losses_and_gradients_are_the_cpus[plain-dlite]",
    ]
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--small", "--minutes", "20", "--output", tmp_path / "out"]
    done = subprocess.run([*command, "--tests", *tests], cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    report = (tmp_path / "out/report.md").read_text()
    assert done.returncode == 1
    assert all(text in report for text in ("1 failed", "1 passed", "test_bad`", "tests.log: ended with status 1"))
    assert (report.count("×"), "benchmarks.log" in report) == (16, False)


def test_a_part_that_outlasts_its_time_is_stopped_and_named(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE", 0)
    part = gpu_check.Part(tmp_path / "slow.log", ["-c", "import time; time.sleep(600)"])
    gpu_check.wait([part], deadline=0, report=lambda: None)
    assert "slow.log: ran out of time" in gpu_check.describe([part], tmp_path / "none.md")
