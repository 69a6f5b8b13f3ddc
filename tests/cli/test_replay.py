from pathlib import Path

import pytest

import lit_dlm
from tests.cli.shell import figures_of, run
from tests.tiny import read_rows, write_rows


def says(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("method", ["dlm", "dlite"])
def test_each_turn_is_answered_as_if_alone_after_the_recorded_or_its_own_answers(trained, method):
    recorded = [says("user", "one two"), says("assistant", "three"), says("user", "four"), says("assistant", "five")]
    too_long = [*recorded[:2], says("user", "x" * 9000), *recorded[1:3]]
    write_rows(Path("talks.jsonl"), [{"messages": recorded}, {"turns": ["six", "seven"]}, {"messages": too_long}])
    flags = ["--ckpt_path", f"runs/lab-{method}", "--data.replay", "true", "--trainer.accelerator", "cpu"]
    figures_of(["predict", *flags, "--data.predict", "talks.jsonl"])

    model, rows = lit_dlm.load(f"runs/lab-{method}", device="cpu"), read_rows("predictions.jsonl")
    own = [says("user", "six"), says("assistant", rows[1]["turns"][0]["text"]), says("user", "seven")]
    expected = [result.token_ids for result in model.generate([recorded[:1], recorded[:3], own[:1], own, recorded[:1]])]
    assert [turn["token_ids"] for row in rows for turn in row["turns"]] == expected
    assert [row["turns_left_out"] for row in rows] == [0, 0, 2]
    assert rows[0]["turns"][1]["stats"]["reused_tokens"] >= 8

    figures = figures_of(["test", *flags, "--data.test", "talks.jsonl"])
    assert figures["test/turns_left_out"] == 2
    for name in ("context_256/speed_up", "drafter/tau", "drafter/accepted_at_7", "drafter/draft_ms"):
        assert (f"test/{name}" in figures) == (method == "dlite")


def test_a_targets_own_predictions_train_its_drafter():
    run("fit --config lab/ar.yaml")
    run("predict --ckpt_path runs/lab-ar --data.predict train.jsonl --model.sampler.temperature 1 --output own.jsonl")
    run("fit --config lab/dlite.yaml --data.train own.jsonl")
    for name in ("ar", "dlite"):
        run(f"predict --ckpt_path runs/lab-{name} --data.predict prompts.jsonl --output {name}.jsonl")
    assert [row["token_ids"] for row in read_rows("dlite.jsonl")] == [row["token_ids"] for row in read_rows("ar.jsonl")]
