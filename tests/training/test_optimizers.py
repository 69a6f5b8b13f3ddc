"""Optimisers and schedules, against torch's and transformers' own in a loop written out by hand."""

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from torch.optim import lr_scheduler
from transformers import get_wsd_schedule

from lit_dlm import AdamW, Autoregressive, Muon, TorchOptimizer, TorchSchedule, UserError, WarmupStableDecay
from lit_dlm.config.parsed import Parsed
from lit_dlm.storage.settings import to_json
from tests.tiny import tiny
from tests.training.scripts import METHODS, Curves, assert_same_weights, data, model_of, trainer, weights

CONSTANT = {"learning_rate": 0.01, "min_lr_ratio": 1, "warmup_ratio": 0}


class Gradients(Callback):
    def __init__(self):
        self.steps = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.steps.append({name: weight.grad.clone() for name, weight in module.named_parameters()})


def rates_of(make_scheduler, steps, rate=0.01):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=rate)
    scheduler, rates = make_scheduler(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def logged_rates(model, name="backbone", **settings):
    trainer(logger=(curves := Curves()), **settings).fit(model, data())
    return curves[f"learning_rate/{name}"]


def muon_by_hand(named):
    hidden = [weight for name, weight in named.items() if name.endswith("_proj.weight")]
    tables = [weight for name, weight in named.items() if "embed_tokens" in name or "lm_head" in name]
    norms = [weight for name, weight in named.items() if "norm" in name]
    return [
        torch.optim.Muon(hidden, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(tables, lr=0.01, weight_decay=0.1, betas=(0.9, 0.95)),
        torch.optim.AdamW(norms, lr=0.01, weight_decay=0, betas=(0.9, 0.95)),
    ]


@pytest.mark.parametrize(
    ("optimizer", "by_hand"),
    [
        (Muon(**CONSTANT), muon_by_hand),
        (
            TorchOptimizer(name="SGD", options={"momentum": 0.8}, **CONSTANT),
            lambda named: [torch.optim.SGD(named.values(), lr=0.01, momentum=0.8)],
        ),
        (TorchOptimizer(name="Adafactor", **CONSTANT), lambda named: [torch.optim.Adafactor(named.values(), lr=0.01)]),
    ],
)
def test_updates_are_those_of_torch(optimizer, by_hand):
    model, named = tiny(Autoregressive, optimizer=optimizer), dict(tiny(Autoregressive).named_parameters())
    trainer(max_steps=3, callbacks=[gradients := Gradients()]).fit(model, data())
    rules = by_hand(named)
    for step in gradients.steps:
        for name, weight in named.items():
            weight.grad = step[name]
        for rule in rules:
            rule.step()
    torch.testing.assert_close(dict(model.named_parameters()), named, rtol=0, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_muon_under_a_torch_schedule_resumes_exactly(method, tmp_path):
    def fit(callbacks=(), **resuming):
        model = model_of(method, tmp_path, optimizer=Muon(0.01, schedule=TorchSchedule("OneCycleLR")))
        callbacks = [LearningRateMonitor(), *callbacks]
        script = trainer(max_steps=4, logger=Curves(), callbacks=callbacks, enable_checkpointing=True)
        script.fit(model, data(), **resuming)
        assert {group["muon"] for group in script.optimizers[0].param_groups} == {True, False}
        return weights(model)

    whole = fit([ModelCheckpoint("kept", "{step}", every_n_train_steps=2, save_top_k=-1)])
    assert_same_weights(fit(ckpt_path="kept/step=2.ckpt"), whole)


def test_warmup_stable_decay_is_transformers():
    optimizer = AdamW(0.01, min_lr_ratio=0, warmup_ratio=0.2, schedule=WarmupStableDecay(decay_ratio=0.5))
    theirs = rates_of(lambda rule: get_wsd_schedule(rule, 2, 4, num_stable_steps=4, decay_type="linear"), 11)
    # Theirs spends its first step at rate 0.
    assert logged_rates(tiny(Autoregressive, optimizer=optimizer), max_steps=10) == pytest.approx(theirs[1:])


@pytest.mark.parametrize(
    ("schedule", "by_hand"),
    [
        (TorchSchedule(), lambda rule: lr_scheduler.CosineAnnealingLR(rule, 6)),
        (TorchSchedule("OneCycleLR"), lambda rule: lr_scheduler.OneCycleLR(rule, 0.01, 6)),
        (TorchSchedule("StepLR", {"step_size": 2}), lambda rule: lr_scheduler.StepLR(rule, 2)),
    ],
)
def test_a_torch_schedule_counts_optimiser_steps(schedule, by_hand):
    model = tiny(Autoregressive, optimizer=AdamW(0.01, schedule=schedule))
    assert logged_rates(model, max_steps=6, accumulate_grad_batches=2) == pytest.approx(rates_of(by_hand, 6))


def test_a_plateau_is_looked_for_at_each_validation():
    never_better = {"patience": 0, "factor": 0.5, "threshold": 100, "threshold_mode": "abs"}
    optimizer = AdamW(0.01, schedule=TorchSchedule("ReduceLROnPlateau", never_better, monitor="val/loss"))
    rates = logged_rates(tiny(Autoregressive, optimizer=optimizer), max_steps=7, val_check_interval=2)
    assert rates == [0.01] * 4 + [0.005] * 2 + [0.0025]


@pytest.mark.parametrize("method", METHODS)
def test_configure_optimizers_may_be_overridden(method, tmp_path):
    model = model_of(method, tmp_path)

    def configure_optimizers():
        rule = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.01)
        scheduler = lr_scheduler.LinearLR(rule, 1, 0, total_iters=model.trainer.estimated_stepping_batches)
        return {"optimizer": rule, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    model.configure_optimizers = configure_optimizers
    assert logged_rates(model, "group_0", max_epochs=1) == pytest.approx([0.01, 0.0075, 0.005, 0.0025])


def test_an_own_scheduler_steps_once_an_epoch_and_only_the_optimised_weights_are_clipped():
    class HeadOnly(Autoregressive):
        def configure_optimizers(self):
            rule = torch.optim.SGD(self.backbone.transformer.lm_head.parameters(), lr=0.01)
            return [rule], [lr_scheduler.ExponentialLR(rule, 0.5)]

    curves, gradients = Curves(), Gradients()
    trainer(max_steps=9, accumulate_grad_batches=2, logger=curves, callbacks=[gradients]).fit(tiny(HeadOnly), data())
    assert curves["learning_rate/group_0"] == [0.01] * 4 + [0.005] * 4 + [0.0025]
    norms = [float(step["backbone.transformer.lm_head.weight"].norm()) for step in gradients.steps]
    assert curves["train/gradient_norm"] == pytest.approx(norms)


def test_a_config_chooses_the_rule_and_keeps_the_methods_own_defaults():
    flags = "--model DLiteDrafter --model.target x --model.optimizer Muon --model.optimizer.schedule WarmupStableDecay"
    parsed = Parsed(["fit", *flags.split(), "--model.optimizer.schedule.decay_ratio=0.1"])
    expected = Muon(4e-4, 0.0, 0.04, 0.0, schedule=WarmupStableDecay(0.1))
    assert parsed.resolved()["model"]["init_args"]["optimizer"] == to_json(expected)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: TorchOptimizer(name="Adom"), "no 'Adom': choose from ASGD"),
        (lambda: TorchOptimizer(name="Muon"), r"lit_dlm\.Muon"),
        (lambda: TorchOptimizer(name="LBFGS"), "LBFGS refuses"),
        (lambda: TorchOptimizer(options={"betas": (0, 0)}), "SGD refuses its settings.*betas"),
        (lambda: TorchOptimizer(options={"lr": 1}), "outside options"),
        (lambda: TorchOptimizer(name="Rprop", weight_decay=0.1), "no weight decay"),
        (lambda: TorchSchedule("StepLR"), "step_size"),
        (lambda: TorchSchedule("ReduceLROnPlateau"), "needs a `monitor`"),
        (lambda: WarmupStableDecay(2), "decay_ratio"),
    ],
)
def test_bad_settings_are_refused_before_training(make, cause):
    with pytest.raises(UserError, match=cause):
        make()
