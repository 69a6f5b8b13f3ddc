"""examples/own_callbacks.py"""

import pytest

from tests.callbacks.runs import assert_same_weights, command, last_values
from tests.cli.shell import curve, refused, run
from tests.tiny import ROOT, read_rows

# So little training leaves the answers long enough to stutter.
FLAGS = "--data.val prompts.jsonl --trainer.max_steps 6 --model.optimizer.learning_rate 1e-4"


def test_a_study_and_an_ablation_of_ones_own(lab, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    fit = command("dlm", "outside", flags=f"{FLAGS} --config {ROOT}/examples/own_callbacks.yaml")
    run(fit)
    assert curve("outside", "ablation/block_size") == {1: 2, 2: 2, 3: 8, 4: 8, 5: 2, 6: 2}
    run(command("dlm", "listed", ("BlockSizeAblation", {"schedule": {0: 2, 2: 8, 4: 2}}), flags=FLAGS))
    assert_same_weights("outside", "listed")

    run("predict --ckpt_path listed --data.predict prompts.jsonl --output listed.jsonl")
    answers = [row["token_ids"] for row in read_rows("listed.jsonl")]
    repeats = [tokens[place] == tokens[place - 1] for tokens in answers for place in range(1, len(tokens))]
    assert any(repeats)
    assert last_values("outside", "stutter") == {"": pytest.approx(sum(repeats) / len(repeats))}

    assert "AlternatingBlockSize.period" in refused(f"{fit} --trainer.callbacks.period 3", capsys)
