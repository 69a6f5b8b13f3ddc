"""docs/adding_a_method.md, on the lab's data."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

import lit_dlm
from lit_dlm.analysis import read_sweep
from tests.cli.shell import curve, refused, run, suggested
from tests.tiny import ROOT, read_rows, stock, write_rows

FIT = "fit --config examples/two_ahead.yaml"


@pytest.fixture(autouse=True)
def example(monkeypatch):
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.syspath_prepend(Path("examples").resolve())
    rows = [{"question": f"Ann has {n} pens", "answer": "so Ann has 7 pens , buys 5 , loses 3"} for n in range(19)]
    write_rows(Path("train.jsonl"), rows)
    config, lab = (yaml.safe_load(Path(name).read_text()) for name in ("examples/two_ahead.yaml", "lab/ar.yaml"))
    config["model"]["init_args"] |= {"backbone": "lab/ar.yaml", "optimizer": {"learning_rate": 0.02}}
    config |= {"data": lab["data"], "trainer": {**lab["trainer"], "max_steps": 40}}
    Path("examples/two_ahead.yaml").write_text(yaml.safe_dump(config))


def test_it_trains_and_predicts_the_greedy_tokens_in_fewer_passes(capsys):
    run(FIT)
    run(f"{suggested(capsys.readouterr().err)} --data.limit 1")
    losses = curve("runs/examples-two_ahead", "train/loss")
    assert losses[40] < losses[1] / 2
    predict = "predict --ckpt_path runs/examples-two_ahead --data.predict prompts.jsonl"
    assert "--trust_classes true" in refused(predict, capsys)
    run(f"{predict} --trust_classes true")
    plain = stock(lit_dlm.load("runs/examples-two_ahead", trust_classes=True))
    for row in read_rows("predictions.jsonl"):
        prompt = torch.tensor([row["prompt_token_ids"]])
        assert row["token_ids"] == plain.generate(prompt, max_new_tokens=64)[0, prompt.shape[1] :].tolist()
        assert row["stats"]["tpf"] > 1


@pytest.mark.slow
def test_it_sweeps():
    run("sweep --config examples/guess_weight.yaml")
    rows = read_sweep("guess_weight").rows
    assert list(rows["model.guess_weight"]) == ["0.1", "1.0"]
    assert rows["tpf"][1] > 1
    assert rows["val/guess_loss"][1] < rows["val/guess_loss"][0]
