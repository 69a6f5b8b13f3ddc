"""A few steps of every method, in each way of training on a GPU, follow those of the CPU in fp32."""

import pytest
import torch
from lightning import Callback, Trainer

from lit_dlm import FSDP, DataModule
from tests.methods.every_method import EXAMPLE, METHODS
from tests.tiny import write_rows

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
# With fp16, the first steps only find the loss's scale.
STEPS = {"plain": 3, "FSDP": 3, "fp16": 20, "compiled": 3}


class Watch(Callback):
    def __init__(self):
        self.losses, self.norms = [], []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(float(outputs["terms"]["loss"]))
        self.norms.append(float(module.gradient_norm))


def fit(name, folder, steps, *, compiled=False, **settings):
    torch.manual_seed(0)
    model = (METHODS | EXAMPLE)[name](folder, {"initializer_range": 0.1, "head_dim": 16}, torch_compile=compiled)
    rows = [{"question": f"Ann has {n} pens", "answer": f"so Ann has {n} pens , buys 5 , loses 3"} for n in range(19)]
    data, watch = DataModule(train=write_rows(folder / "train.jsonl", rows), val_size=2, batch_size=4), Watch()
    trainer = Trainer(max_steps=steps, devices=1, num_sanity_val_steps=0, callbacks=[watch], **QUIET, **settings)
    trainer.fit(model, data)
    return watch


@pytest.fixture
def no_process_group_left():
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("no_process_group_left")
@pytest.mark.parametrize("name", METHODS | EXAMPLE)
@pytest.mark.parametrize("mode", ["compiled", "FSDP", "fp16", "plain"])  # the slowest first
def test_losses_and_gradients_are_the_cpus(mode, name, device, tmp_path, tmp_path_factory):
    expected = fit(name, tmp_path, STEPS[mode], accelerator="cpu")
    precision = "32-true" if device == "cpu" else "16-mixed" if mode == "fp16" else "bf16-mixed"
    settings = {"accelerator": device, "precision": precision, "strategy": FSDP() if mode == "FSDP" else "auto"}
    found = fit(name, tmp_path_factory.mktemp("again"), STEPS[mode], compiled=mode == "compiled", **settings)
    assert found.losses == pytest.approx(expected.losses, rel=0.1, abs=0.01)
    assert found.norms[-1] == pytest.approx(expected.norms[-1], rel=0.3)
