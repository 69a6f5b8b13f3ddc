"""Lightning's usual calls, from a script."""

import math

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import LearningRateFinder, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lit_dlm import AdamW, Autoregressive, BlockDLM, Generation, LoRA, UserError
from tests.tiny import tiny
from tests.training.scripts import METHODS, ROWS, Curves, assert_same_weights, data, model_of, trainer, weights


class Seen(Callback):
    def __init__(self):
        self.batches, self.weights = [], []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch.whole.token_ids.tolist())


@pytest.mark.parametrize("method", METHODS)
def test_a_script_fits_logs_tests_predicts_reloads_and_saves(method, tmp_path):
    model = model_of(method, tmp_path, optimizer=AdamW(learning_rate=0.01, min_lr_ratio=0.5, warmup_ratio=0))
    curves, keeper, prompts = Curves(), ModelCheckpoint("kept"), [row["question"] for row in ROWS[:3]]
    script = trainer(max_steps=4, logger=curves, callbacks=[LearningRateMonitor(), keeper], enable_checkpointing=True)
    script.fit(model, data())

    for name in ("train/loss", "train/gradient_norm", "train/tokens_per_second"):
        assert list(curves.values[name]) == [1, 2, 3, 4]
        assert all(0 < value < math.inf for value in curves[name])
    ours, monitored = (next(name for name in curves.values if name.startswith(start)) for start in ("learn", "lr-"))
    assert curves[ours] == curves[monitored]
    assert (curves[ours][0], curves[ours][-1]) == (0.01, 0.005)
    assert curves.settings["optimizer"]["init_args"]["learning_rate"] == 0.01

    expected = [answer.token_ids for answer in model.generate(prompts)]
    answers = script.predict(model, data())
    assert all(isinstance(answer, Generation) for answer in answers)
    assert [answer.token_ids for answer in answers] == expected
    [figures] = script.test(model, data(), verbose=False)
    assert figures["test/new_tokens"] == (len(expected[0]) + len(expected[1])) / 2 == curves["test/new_tokens"][0]
    [validated] = script.validate(model, data(), verbose=False)
    assert validated
    assert all(value == pytest.approx(curves[name][0]) for name, value in validated.items())

    reloaded = type(model).load_from_checkpoint(keeper.best_model_path)
    assert_same_weights(weights(reloaded), weights(model))
    for other in (reloaded, type(model)(**model.hparams)):
        assert other.settings()["init_args"] | {"backbone": ""} == model.settings()["init_args"] | {"backbone": ""}
    trainer(max_steps=5).fit(reloaded, data(), ckpt_path=keeper.best_model_path)
    assert reloaded.global_step == 5

    model.save_pretrained("saved")
    assert [answer.token_ids for answer in type(model).from_pretrained("saved").generate(prompts)] == expected


@pytest.mark.parametrize("method", METHODS)
def test_lr_find_sets_the_rate_and_leaves_no_other_trace(method, tmp_path):
    model, script, rows = model_of(method, tmp_path), trainer(max_steps=4), data()
    torch.manual_seed(1)
    found = Tuner(script).lr_find(model, datamodule=rows, min_lr=1e-6, num_training=14, early_stop_threshold=None)
    assert len(found.results["loss"]) == 14
    assert model.optimizer.learning_rate == model.learning_rate == found.suggestion()
    script.fit(model, rows)

    plain = model_of(method, tmp_path, optimizer=model.optimizer)
    torch.manual_seed(1)
    trainer(max_steps=4).fit(plain, data())
    assert_same_weights(weights(model), weights(plain))


def test_the_rate_finder_as_a_callback_may_diverge_and_its_rate_is_trained_with(caplog):
    model, curves = tiny(Autoregressive, optimizer=AdamW(min_lr_ratio=1, warmup_ratio=0)), Curves()
    finder = LearningRateFinder(min_lr=1e-30, max_lr=1e30, num_training_steps=30, early_stop_threshold=None)
    trainer(max_steps=1, logger=curves, callbacks=[finder]).fit(model, data())
    assert "Step 30 is skipped" in caplog.text
    assert curves["learning_rate/backbone"] == [finder.optimal_lr.suggestion()]


def test_a_subclass_keeps_a_learning_rate_of_its_own():
    class Own(Autoregressive):
        def __init__(self, backbone, learning_rate=0.5, **kwargs):
            super().__init__(backbone, **kwargs)
            self.save_hyperparameters("learning_rate")
            self.learning_rate = self.hparams.learning_rate

    model = tiny(Own)
    assert (model.learning_rate, model.optimizer.learning_rate) == (0.5, 1e-5)


@pytest.mark.parametrize(
    ("settings", "steps", "different"),
    [
        ({"overfit_batches": 2, "max_epochs": 3}, 6, 2),
        ({"overfit_batches": 0.25, "max_steps": 3}, 3, 1),
        ({"limit_train_batches": 3, "max_epochs": 2}, 6, 6),
        ({"limit_train_batches": 0.5, "max_epochs": 1}, 2, 2),
        ({"max_epochs": 1}, 4, 4),
    ],
)
def test_limits_on_batches(settings, steps, different):
    """An epoch is 16 rows in steps of 4."""
    script = trainer(callbacks=[seen := Seen()], **settings)
    script.fit(tiny(Autoregressive), data())
    assert script.global_step == script.estimated_stepping_batches == steps
    assert len({tuple(batch) for batch in seen.batches}) == different


@pytest.mark.parametrize("call", ["fit", "test", "predict"])
def test_a_raw_loader_is_refused_even_after_a_datamodule(call):
    model, script = tiny(Autoregressive), trainer(max_steps=1)
    script.validate(model, data(), verbose=False)
    with pytest.raises(UserError, match=r"Pass datamodule=lit_dlm\.DataModule"):
        getattr(script, call)(model, DataLoader(ROWS))


def test_scale_batch_size_says_what_to_do_instead():
    with pytest.raises(UserError, match="raise accumulate_grad_batches"):
        Tuner(trainer(max_steps=1)).scale_batch_size(tiny(Autoregressive), datamodule=data())


def test_a_subclass_may_return_a_bare_loss():
    class Bare(Autoregressive):
        def training_step(self, batch):
            return super().training_step(batch)["loss"]

    bare, usual = Curves(), Curves()
    for method, curves in ((Bare, bare), (Autoregressive, usual)):
        trainer(max_steps=2, logger=curves, accumulate_grad_batches=2).fit(tiny(method), data())
    assert bare["train/loss"] == pytest.approx(usual["train/loss"])
    assert len(bare["train/loss"]) == 2


def test_a_drafter_that_has_been_through_its_stages_trains_again_as_its_saved_copy_does(tmp_path):
    model = model_of("dlite", tmp_path)
    trainer(max_steps=8).fit(model, data())
    model.save("first")
    copy = type(model).from_pretrained("first")
    for drafter in (model, copy):
        torch.manual_seed(1)
        trainer(max_steps=4).fit(drafter, data())
    assert_same_weights(weights(model), weights(copy))


class TestCheckpoints:
    @pytest.fixture
    def trained(self):
        model, script = tiny(BlockDLM, block_size=8, lora=LoRA(2), optimizer=AdamW(0.01)), trainer(max_steps=2)
        script.fit(model, data())
        script.save_checkpoint("last.ckpt")
        return model

    def test_settings_and_adapters_come_back(self, trained):
        stored = torch.load("last.ckpt", weights_only=True)["hyper_parameters"]
        reloaded = BlockDLM.load_from_checkpoint("last.ckpt")
        assert reloaded.hparams.block_size == reloaded.block_size == stored["block_size"] == 8
        assert_same_weights(weights(reloaded), weights(trained))
        assert BlockDLM.load_from_checkpoint("last.ckpt", block_size=2).block_size == 2

    def test_a_call_that_names_the_backbone_keeps_the_stored_settings(self, trained):
        reloaded = BlockDLM.load_from_checkpoint("last.ckpt", backbone="builtin:qwen3")
        assert reloaded.block_size == 8
        assert_same_weights(weights(reloaded), weights(trained))

    def test_what_does_not_fit_is_named(self, trained):
        for method, settings, cause in (
            (Autoregressive, {}, r"holds a lit_dlm\.BlockDLM"),
            (BlockDLM, {"blocksize": 2}, "no setting 'blocksize'"),
            (BlockDLM, {"lora": None}, r"differ in \d+ weights"),
            (BlockDLM, {"lora": LoRA(3)}, "lora_A"),
        ):
            with pytest.raises((UserError, RuntimeError), match=cause):
                method.load_from_checkpoint("last.ckpt", **settings)
