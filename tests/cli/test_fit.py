import json
import math
import shutil
import signal
import subprocess
import sys
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from torch.testing import assert_close

import lit_dlm
from lit_dlm.runs import folder as run_folder
from lit_dlm.storage import source_code
from lit_dlm.training.training_log import TrainingLog
from tests.cli.shell import curve, curves, events, refused, run, weights
from tests.tiny import ROOT, read_rows

AR, DLM, SIGMA, PDD, DLITE = (f"fit --config lab/{name}.yaml" for name in ("ar", "dlm", "sigma", "pdd", "dlite"))
# With the run that each starts from by its folder, which spares setting that run up again. They need `trained`.
ON_DLM, ON_SIGMA = (f"{fit} --model.backbone runs/lab-ar" for fit in (DLM, SIGMA))
ON_PDD, ON_DLITE = f"{PDD} --model.backbone runs/lab-sigma", f"{DLITE} --model.target runs/lab-ar"


def test_a_config_trains_its_start_first_and_leaves_a_whole_run(capsys):
    run(f"{DLM} --trainer.enable_progress_bar true")
    assert "training that first" in capsys.readouterr().err
    for name in ("config.yaml", "run.json", "checkpoints/last.ckpt", "model/lit_dlm.json", "model/tokenizer.json"):
        assert Path("runs/lab-dlm", name).is_file()
    assert lit_dlm.load("runs/lab-dlm").block_size == 4
    tags = events("runs/lab-dlm").Tags()
    assert {"train/loss", "train/gradient_norm", "train/tokens_per_second", "val/bound"} <= set(tags["scalars"])
    assert "samples/0/text_summary" in tags["tensors"]
    # One step of warm-up, then half a cosine down to 0.3 of the peak.
    rates = [0.003 * (0.3 + 0.7 * (1 + math.cos(math.pi * share)) / 2) for share in (0, 0, 0.5, 1)]
    assert curve("runs/lab-dlm", "learning_rate/backbone") == pytest.approx(dict(enumerate(rates, 1)))


def test_the_same_fit_again_says_that_it_has_finished(trained, capsys, monkeypatch):
    written = Path("runs/lab-ar/model/model.safetensors").stat().st_mtime_ns
    shutil.copy("train.jsonl", "moved.jsonl")
    run(f"{AR} --data.train moved.jsonl --data.num_workers 1 --trainer.log_every_n_steps 2")
    run(f"{AR} --model.sampler.top_k 3 --trainer.precision 32")
    assert "runs/lab-ar has finished, at step 4.\nNext: " in capsys.readouterr().err
    monkeypatch.setattr(source_code, "FINGERPRINT", "edited")
    run(AR)
    assert "other source code" in capsys.readouterr().err
    assert Path("runs/lab-ar/model/model.safetensors").stat().st_mtime_ns == written


def test_other_settings_data_or_starting_weights_get_a_folder_of_their_own(capsys):
    run(DLM)
    first = weights("runs/lab-dlm")
    run(f"{DLM} --model.masking UniformMasking")
    run(f"{AR} --trainer.max_steps 6")
    run(DLM)
    assert "this one is in runs/lab-dlm-3" in capsys.readouterr().err
    Path("train.jsonl").write_text(Path("train.jsonl").read_text().replace("Ann", "Ben"))
    run(AR)
    assert sorted(path.name for path in Path("runs").glob("lab-*")) == [
        "lab-ar",
        "lab-ar-2",
        "lab-dlm",
        "lab-dlm-2",
        "lab-dlm-3",
    ]
    assert_close(weights("runs/lab-dlm"), first, atol=0, rtol=0)


def test_a_named_folder_refuses_another_experiment_and_says_what_differs(capsys):
    run(f"{AR} --trainer.default_root_dir mine")
    message = refused(f"{AR} --trainer.default_root_dir mine --model.optimizer.learning_rate 0.1", capsys)
    assert "model.optimizer.learning_rate (0.003, now 0.1)" in message


def test_a_folder_in_use_is_refused(trained, capsys):
    with run_folder.RunFolder(Path("runs/lab-ar")).locked():
        assert "Another process" in refused(f"{AR} --trainer.max_steps 5", capsys)


class Killed(Exception):
    pass


def die_after(step, monkeypatch):
    log = TrainingLog.on_train_batch_end

    def dying(self, trainer, *args):
        log(self, trainer, *args)
        if trainer.global_step == step:
            monkeypatch.setattr(TrainingLog, "on_train_batch_end", log)
            raise Killed

    monkeypatch.setattr(TrainingLog, "on_train_batch_end", dying)


@pytest.mark.parametrize(
    "fit",
    [
        ON_DLM,
        f"{ON_DLM} --model.lora.rank 2 --trainer.accumulate_grad_batches 2",
        ON_SIGMA,
        ON_PDD,
        *(f"{ON_DLITE} --model.recipe.teacher {shares}" for shares in ("8", "3", "1 --model.recipe.warm_up 0")),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_weights_and_curve(fit, trained, monkeypatch, capsys):
    command = f"{fit} --trainer.max_steps 9 --trainer.val_check_interval 3"
    run(f"{command} --trainer.default_root_dir whole")
    die_after(5, monkeypatch)
    with pytest.raises(Killed):
        run(f"{command} --trainer.default_root_dir cut")
    assert lit_dlm.load("cut").generate("hi")[0].token_ids
    run(f"{command} --trainer.default_root_dir cut")
    assert "Resuming cut from step 3" in capsys.readouterr().err
    assert_close(weights("cut"), weights("whole"), atol=0, rtol=0)
    assert_same_curves("cut", "whole", rel=0)
    assert {tuple(steps) for tag, steps in curves("whole").items() if "val/" in tag} == {(3, 6, 9)}


BATCH_END, VALIDATION = "on_train_batch_end", ("on_validation_start", "on_validation_end")


@pytest.mark.parametrize(
    ("fit", "moments"),
    [
        *((fit, [(BATCH_END, 6)]) for fit in (ON_DLM, ON_SIGMA, ON_PDD, ON_DLITE)),
        (AR, [*product([BATCH_END], (3, 4, 5)), *product(VALIDATION, (4, 6))]),
        (f"{ON_DLITE} --trainer.accumulate_grad_batches 2", [("on_validation_start", 4)]),
    ],
)
def test_a_stop_signal_costs_no_validation_and_repeats_none(fit, moments, trained):
    command = f"{fit} --trainer.max_steps 6 --trainer.val_check_interval 4 --trainer.default_root_dir"
    run(f"{command} whole")
    for hook, step in moments:
        cut = f"{hook}-{step}"
        with signal_at(hook, step), pytest.raises(SystemExit, match="143"):
            run(f"{command} {cut}")
        run(f"{command} {cut}")
        logged = events(cut)
        validated = {tuple(e.step for e in logged.Scalars(tag)) for tag in logged.Tags()["scalars"] if "val/" in tag}
        assert validated == {(4, 6)}, cut
        assert_same_curves("whole", cut, rel=0)
        assert_close(weights(cut), weights("whole"), atol=0, rtol=0)


def signal_at(hook, step):
    original = getattr(TrainingLog, hook)

    def signalling(self, trainer, *args):
        original(self, trainer, *args)
        if trainer.global_step == step:
            signal.raise_signal(signal.SIGTERM)

    return mock.patch.object(TrainingLog, hook, signalling)


def test_a_run_goes_on_from_its_folder_alone_with_more_steps_and_other_accumulation(trained):
    constant = f"{ON_DLM} --model.optimizer.min_lr_ratio 1 --model.optimizer.warmup_ratio 0"
    run(f"{constant} --trainer.max_steps 6 --trainer.default_root_dir whole")
    run(f"{constant} --trainer.max_steps 3 --trainer.default_root_dir begun")
    shutil.move("begun", "moved")
    run("fit --ckpt_path moved --trainer.max_steps 6 --trainer.accumulate_grad_batches 4")
    assert curve("moved", "train/loss") == pytest.approx(curve("whole", "train/loss"), rel=1e-4)


def test_an_old_checkpoint_is_replaced_without_a_validation_and_beats_an_older_model(monkeypatch):
    run(f"{AR} --trainer.max_steps 2")
    die_after(5, monkeypatch)
    with pytest.raises(Killed):
        run(f"{AR} --trainer.max_steps 9 --checkpoint_minutes 0")
    saved = torch.load("runs/lab-ar/checkpoints/last.ckpt")
    assert saved["global_step"] == 4
    assert_close(lit_dlm.load("runs/lab-ar", device="cpu").state_dict(), saved["state_dict"])


def test_a_model_whose_checkpoint_is_gone_is_not_trained_over(trained, capsys):
    shutil.rmtree("runs/lab-ar/checkpoints")
    assert "no checkpoint to go on from" in refused(f"{AR} --trainer.max_steps 9", capsys)


@pytest.mark.parametrize("name", ["runs/lab-ar", "runs/lab-ar/model", "copy.ckpt"])
def test_ckpt_path_into_another_folder_starts_from_its_weights_under_the_new_settings(trained, name):
    shutil.copy("runs/lab-ar/checkpoints/last.ckpt", "copy.ckpt")
    run(f"{AR} --ckpt_path {name} --trainer.default_root_dir new --model.optimizer.learning_rate 1e-9")
    assert curve("new", "learning_rate/backbone")[1] == pytest.approx(1e-9)
    assert_close(weights("new"), weights("runs/lab-ar"), atol=1e-6, rtol=0)


def test_a_run_that_diverges_fails_and_saves_no_model(capsys):
    assert "is not finite" in refused(f"{AR} --model.optimizer.learning_rate 1e30", capsys)
    assert not Path("runs/lab-ar/model").exists()


@pytest.mark.parametrize(
    "command",
    [AR, ON_DLM, ON_SIGMA, ON_PDD, ON_DLITE, f"{ON_DLM} --model.attention Bidirectional --model.attention.canvas 3"],
)
def test_accumulation_with_empty_shares_is_the_same_experiment(command, trained):
    run(f"{command} --trainer.default_root_dir one")
    run(f"{command} --trainer.default_root_dir eight --trainer.accumulate_grad_batches 8")
    assert_same_curves("one", "eight")


@pytest.mark.slow
@pytest.mark.parametrize("fit", [DLM, SIGMA, PDD, DLITE])
def test_two_ranks_are_the_same_experiment(fit):
    run(f"{fit} --trainer.default_root_dir one")
    flags = "--trainer.default_root_dir two --trainer.devices 2 --trainer.accumulate_grad_batches 4"
    subprocess.run([sys.executable, ROOT / "main.py", *f"{fit} {flags}".split()], check=True, timeout=300)
    assert_same_curves("one", "two")


def assert_same_curves(first, second, rel=1e-4):
    expected, found = curves(first), curves(second)
    for tag in expected.keys() - {"train/tokens_per_second"}:
        assert found[tag] == pytest.approx(expected[tag], rel=rel, abs=rel / 100), tag


@pytest.mark.parametrize(
    ("flags", "stored", "steps"),
    [
        ("--trainer.val_check_interval 00:00:00:00", "00:00:00:00", [1, 2, 3, 4]),
        ("--trainer.val_check_interval 2:00:00:00", "02:00:00:00", [4]),
        ("--config daily.yaml", "01:00:00:00", [4]),
        ("--config daily.yaml --trainer.val_check_interval 2", 2, [2, 4]),
    ],
)
def test_the_validation_interval_may_be_a_time(flags, stored, steps):
    Path("daily.yaml").write_text("trainer:\n  val_check_interval: 1:00:00:00")
    run(f"{AR} {flags}")
    assert list(curve("runs/lab-ar", "val/loss")) == steps
    assert yaml.safe_load(Path("runs/lab-ar/config.yaml").read_text())["trainer"]["val_check_interval"] == stored


@pytest.mark.parametrize(("interval", "step"), [("1", 2), ("2", 4), ("00:00:00:00", 2)])
def test_early_stopping_ends_a_run_at_the_second_validation_if_nothing_is_good_enough(interval, step, capsys):
    settings = "{monitor: val/loss, min_delta: 100, patience: 1}"
    stopping = f"--trainer.callbacks '{{class_path: EarlyStopping, init_args: {settings}}}'"
    run(f"{AR} {stopping} --trainer.val_check_interval {interval} --trainer.max_steps 8")
    assert f"Training stopped early, at step {step} of 8" in capsys.readouterr().err


def test_a_setting_that_lightning_refuses_late_gets_one_line(capsys):
    assert "increase the `limit_val_batches`" in refused(f"{AR} --trainer.limit_val_batches 0.1", capsys)


def test_epochs_are_turned_into_steps():
    run(f"{AR} --trainer.max_steps -1 --trainer.max_epochs 2")
    assert json.loads(Path("runs/lab-ar/model/lit_dlm.json").read_text())["step"] == 9  # 2 × 27 examples / 6


@pytest.mark.parametrize("fit", [ON_DLM, ON_PDD, f"{ON_DLITE} --model.history 4"])
def test_mixed_precision_trains_fp32_weights(fit, trained):
    run(f"{fit} --trainer.precision bf16-mixed --trainer.max_steps 2 --trainer.default_root_dir mixed")
    assert all(
        w.dtype == torch.float32 and w.isfinite().all() for w in weights("mixed").values() if w.is_floating_point()
    )


def test_ckpt_path_gives_another_method_its_weights_and_not_its_settings():
    run(AR)
    run(f"{SIGMA} --ckpt_path runs/lab-ar --model.sampler.steps 9")
    run("predict --ckpt_path runs/lab-sigma --data.predict prompts.jsonl --model.sampler SpeculativeSampler")
    passes = [row["stats"]["passes"] for row in read_rows("predictions.jsonl")]
    assert all(counts["decode"] == counts["verify"] for counts in passes)


@pytest.mark.parametrize("baseline", ["dflash_like", "dspark_like"])
@pytest.mark.filterwarnings(r"error:\s*Changing class_path")
def test_a_second_config_turns_a_drafter_into_a_baseline(baseline, trained):
    run(f"{ON_DLITE} --config baselines/{baseline} --trainer.max_steps 1 --trainer.default_root_dir baseline")
    assert lit_dlm.load("baseline").drafter.slot_count == 0


@pytest.mark.parametrize(("flags", "steps"), [("true", 1), ("3", 3), ("2 --trainer.accumulate_grad_batches 3", 2)])
def test_a_trial_run_takes_its_steps_validates_and_saves_nothing(flags, steps, monkeypatch):
    validated = []
    monkeypatch.setattr(TrainingLog, "on_validation_end", lambda _, trainer, __: validated.append(trainer.global_step))
    run(f"{AR} --trainer.fast_dev_run {flags}")
    assert validated == [steps]
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data.train gone.jsonl", "gone.jsonl"),
        ("--config gone.yaml", "no config file gone.yaml"),
        ("--config broken.yaml", "broken.yaml is not valid YAML"),
        ("--model.backbone ./gone", "Unknown model './gone'"),
        ("--model.backbone builtin:gpt9", "Unknown model builtin:gpt9"),
        ("--model.backbone lab", "lab holds no model"),
        ("--model.backbone train.jsonl", "train.jsonl is not a whole lit-dlm checkpoint"),
        ("--model lit_dlm.Gone", "Gone"),
        ("--model.block_size 0", "block_size must be at least 1"),
        ("--model.block_size many", "model.block_size: Expected int"),
        ("--model.blok_size 8", "blok_size"),
        ("--model.sampler.threshold 2", "threshold must be between 0 and 1"),
        ("--model.masking.half_life -1", "half_life must be positive"),
        ("--model.optimizer.learning_rate 0", "learning_rate must be positive"),
        ("--model.mask_token_id 9999", "mask_token_id has a token id outside"),
        ("--model.config_overrides '{hiden_size: 8}'", "no setting 'hiden_size'"),
        ("--model.config_overrides '{max_position_embeddings: 8}'", "context"),
        ("--data.batch_size 0", "batch_size must be at least 1"),
        ("--data.train unanswered.jsonl", "unanswered.jsonl"),
        ("--trainer.max_steps -1", "Set trainer.max_steps"),
        ("--trainer.precision bf16-true", "does not keep the weights in fp32"),
        ("--trainer.val_check_interval 0.5", "val_check_interval"),
        ("--trainer.val_check_interval 0", "val_check_interval"),
        ("--trainer.val_check_interval 1:30", "DD:HH:MM:SS"),
        ("--trainer.max_time '{minuts: 5}'", "minuts"),
        ("--trainer.check_val_every_n_epoch 2", "set trainer.val_check_interval"),
        ("--trainer.min_steps 2", "min_steps and min_epochs do not apply"),
        ("--trainer.min_epochs 1", "min_steps and min_epochs do not apply"),
        ("--trainer.limit_train_batches 0", "must not be 0"),
        ("--trainer.callbacks GradientAccumulationScheduler --trainer.callbacks.scheduling '{0: 2}'", "batch_size"),
        ("--trainer.strategy ddp_spawn", "must be auto, ddp or lit_dlm.FSDP"),
        ("--trainer.devices -1", "devices"),
        ("--trainer.accelerator tpu", "torch_xla"),
        ("--trainer.gradient_clip_val -1", "gradient_clip_val"),
        ("--model.config_overrides '{hidden_size: x}'", "hidden_size cannot be 'x'"),
        ("--model.config_overrides '{num_key_value_heads: 3}'", "does not divide"),
        ("--model.backbone builtin:llama --model.config_overrides '{attention_dropout: 0.1}'", "no dropout"),
        ("--ckpt_path builtin:qwen3 --model.backbone builtin:llama", "give one of them"),
        ("--trainer.accelerator abacus", "abacus"),
        ("--colour blue", "no setting colour"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_is_trained(flags, cause, capsys):
    Path("broken.yaml").write_text("model: [")
    Path("unanswered.jsonl").write_text('{"messages": [{"role": "user", "content": "hi"}]}\n' * 20)
    assert cause in refused(f"{DLM} {flags}", capsys)
    assert not list(Path().glob("runs/*/tensorboard"))


def test_running_out_of_memory_names_the_settings(monkeypatch, capsys):
    forward = lit_dlm.Autoregressive.forward
    monkeypatch.setattr(lit_dlm.Autoregressive, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "out of memory while training: lower data.batch_size" in refused(AR, capsys)
    monkeypatch.setattr(lit_dlm.Autoregressive, "forward", forward)
    run(f"{AR} --data.batch_size 2")
    assert Path("runs/lab-ar/model").is_dir()
