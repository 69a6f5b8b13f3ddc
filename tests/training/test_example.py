import csv
from pathlib import Path

import lit_dlm
from examples.lightning_script import main
from tests.tiny import tiny


def test_the_example_converts_logs_tests_predicts_reloads_and_saves(capsys):
    tiny(lit_dlm.Autoregressive).save("base")
    main("base", "3")
    printed = capsys.readouterr().out
    assert "Accuracy 0% at " in printed
    assert "Saved with block size 4" in printed
    with Path("runs/script/version_0/metrics.csv").open() as file:
        logged = set(csv.DictReader(file).fieldnames)
    assert {"train/loss", "train/gradient_norm", "learning_rate/backbone", "val/bound", "test/tpf"} <= logged
    assert lit_dlm.load("runs/script/model").optimizer.schedule == lit_dlm.WarmupStableDecay()
