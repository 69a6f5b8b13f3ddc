"""The benchmarks still run, on small shapes. No time is judged here."""

import json
import subprocess
import sys

import pytest
import torch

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
@pytest.mark.parametrize(
    ("flags", "rows"), [("cpu --model builtin:llama --prompts builtin:word_problems:test", 11), ("gpu", 8)]
)
def test_a_suite_writes_its_report(flags, rows, tmp_path):
    # The GPU suite has to run where only torch, transformers and Lightning are installed.
    absent = "sys.modules.update(datasets=None, jsonargparse=None); " if flags == "gpu" else ""
    program = f"import sys; {absent}from benchmarks.__main__ import main; main()"
    command = [sys.executable, "-c", program, *flags.split(), "--small", "--output", tmp_path / "report"]
    subprocess.run(command, cwd=ROOT, check=True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (len(report["comparisons"]), report["environment"]["torch"]) == (rows, torch.__version__)
    assert (tmp_path / "report.md").read_text().count("×") == rows
