"""`lit_dlm.fit`, against the command of that name."""

import json
import os
import signal
from pathlib import Path

import pytest
from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import EarlyStopping

import lit_dlm
from lit_dlm import AdamW, Autoregressive, BlockDLM, DataModule, DLiteDrafter, Sampler, UserError
from lit_dlm.callbacks import Ablation
from lit_dlm.methods.block_dlm import ThresholdSampler
from lit_dlm.methods.dlite import SequentialHead
from tests.cli import shell
from tests.tiny import SIZES, read_rows
from tests.training.scripts import assert_same_weights, weights

TRAINER = {"max_steps": 4, "log_every_n_steps": 1, "accelerator": "cpu", "enable_progress_bar": False}


def build(method=Autoregressive, name="builtin:qwen3", **settings):
    """As the lab's configs do."""
    seed_everything(0)
    sizes = {"config_overrides": SIZES} if name == "builtin:qwen3" else {}
    return method(name, optimizer=AdamW(learning_rate=0.003), **sizes, **settings)


def fit(model, folder, train="train.jsonl", **settings):
    return lit_dlm.fit(model, DataModule(train, test="prompts.jsonl", batch_size=6), folder, **TRAINER | settings)


def record(folder):
    return json.loads(Path(folder, "run.json").read_text())


def test_the_run_is_the_command_lines(capsys):
    shell.run("fit -c lab/dlm.yaml")
    ar = build(sampler=Sampler(max_new_tokens=6))
    assert fit(ar, "ar") == Path("ar")
    fit(build(BlockDLM, ar, block_size=4, sampler=ThresholdSampler(max_new_tokens=6)), "dlm")
    for ours, theirs in (("ar", "runs/lab-ar"), ("dlm", "runs/lab-dlm")):
        assert record(ours)["experiment"] == record(theirs)["experiment"]
        assert_same_weights(shell.weights(ours), shell.weights(theirs))
        assert shell.curve(ours, "train/loss") == shell.curve(theirs, "train/loss")
    capsys.readouterr()
    shell.run("fit --ckpt_path dlm --trainer.max_steps 5")
    assert "Resuming dlm from step 4" in capsys.readouterr().err


def test_ctrl_c_saves_and_the_same_call_resumes_exactly(monkeypatch):
    def drafter():
        return build(DLiteDrafter, "target", feature_count=2, layers=1, head=SequentialHead(8))

    def pressing_ctrl_c(model, *_):
        if model.global_step == 2:
            os.kill(os.getpid(), signal.SIGINT)

    build().save("target")
    rows = read_rows("train.jsonl")
    fit(whole := drafter(), "whole", rows)
    stopped = drafter()
    stopped.on_train_batch_end = lambda *_: pressing_ctrl_c(stopped)
    with pytest.raises(KeyboardInterrupt, match="Step 3 is saved"):
        fit(stopped, "parts", rows)
    with pytest.raises(UserError, match="to resume, build it again"):
        fit(stopped, "parts", rows)
    fit(resumed := drafter(), "parts", rows)
    assert_same_weights(weights(resumed), weights(whole))


def test_a_finished_run_gives_the_model_its_weights_and_last_settings():
    def growing():
        return [Ablation("block_size", schedule={0: 2, 2: 8}), EarlyStopping("val/bound")]

    fit(first := build(BlockDLM, lora=lit_dlm.LoRA(2)), "run", callbacks=growing())
    written = Path("run/checkpoints/last.ckpt").stat().st_mtime_ns
    fit(second := build(BlockDLM, lora=lit_dlm.LoRA(2)), "run", callbacks=growing())
    assert_same_weights(weights(second), weights(first))
    assert (second.block_size, Path("run/checkpoints/last.ckpt").stat().st_mtime_ns) == (8, written)


def test_another_experiment_is_refused_by_what_differs():
    class Scaled(Callback):
        def __init__(self, factor):
            self.factor = factor

    fit(build(), "run", callbacks=[Scaled(1)])
    with pytest.raises(UserError, match=r"'factor': 1.*'factor': 2.*name a new folder"):
        fit(build(), "run", callbacks=[Scaled(2)])
    with pytest.raises(UserError, match=r"lit_dlm\.DataModule, not a str"):
        lit_dlm.fit(build(), "train.jsonl", "other")
