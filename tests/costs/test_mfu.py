import pytest
from lightning import Trainer

from lit_dlm import DataModule
from lit_dlm.costs.gpus import gpu_named
from lit_dlm.training import training_log
from tests.costs.measuring import random_text
from tests.methods.every_method import METHODS


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", None),
        ("NVIDIA L40", None),
    ],
)
def test_a_gpu_is_known_by_whole_words_of_its_name(name, teraflops):
    assert getattr(gpu_named(name), "bf16_teraflops", None) == teraflops


def logged(folder, method="autoregressive"):
    model = METHODS[method](folder)
    data = DataModule(train=random_text(folder / "text", 32 * 64 - 1), max_length=64, batch_size=2, val_size=1)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    trainer = Trainer(accelerator="cpu", max_steps=1, callbacks=[training_log.TrainingLog()], **quiet)
    trainer.fit(model, data)
    return model, trainer.callback_metrics


def test_mfu_is_the_needed_flops_over_the_peak(tmp_path, monkeypatch):
    monkeypatch.setattr(training_log, "gpu_of", lambda device: gpu_named("NVIDIA A100-SXM4-40GB"))
    model, figures = logged(tmp_path)
    matrices = sum(weight.numel() for name, weight in model.named_parameters() if "proj" in name or "head" in name)
    per_token = 6 * matrices + 6 * 2 * 32 * 64  # two layers of width 32, and causal attention over 64 tokens
    expected = per_token * float(figures["train/tokens_per_second"]) / 312e12
    assert float(figures["train/mfu"]) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("method", ["pdd", "dlite"])
def test_methods_around_a_frozen_model_log_mfu(method, tmp_path, monkeypatch):
    monkeypatch.setattr(training_log, "gpu_of", lambda device: gpu_named("NVIDIA H200"))
    assert logged(tmp_path, method)[1]["train/mfu"] > 0


def test_a_cpu_has_no_mfu(tmp_path):
    assert "train/mfu" not in logged(tmp_path)[1]
