"""What a user's script has: a little data, a Trainer, and a logger of its own."""

from collections import defaultdict

import torch
from lightning import Trainer
from lightning.pytorch.loggers import Logger

from lit_dlm import DataModule
from lit_dlm.methods.dlite import Distillation
from tests.methods import every_method

ROWS = [{"question": f"Ann has {a} pens , buys {b} .", "answer": f"#### {a + b}"} for a in range(5) for b in range(4)]
METHODS = list(every_method.METHODS)


def model_of(method, folder, **settings):
    """With stages, for the drafter."""
    stages = {"recipe": Distillation()} if method == "dlite" else {}
    model = every_method.METHODS[method](folder, **stages | settings)
    model.sampler = type(model.sampler)(max_new_tokens=4, seed=0)
    return model


def data(**settings):
    sources = {"train": ROWS[:16], "val": ROWS[16:], "test": ROWS[:2], "predict": ROWS[:3]}
    return DataModule(**{**sources, "batch_size": 4, **settings})


def trainer(**settings):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    defaults = {"accelerator": "cpu", "logger": False, "num_sanity_val_steps": 0, "log_every_n_steps": 1, **quiet}
    return Trainer(**defaults | settings)


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items() if not name.startswith(model.unsaved)}


def assert_same_weights(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


class Curves(Logger):
    name, version = "curves", 0

    def __init__(self):
        super().__init__()
        self.values, self.settings = defaultdict(dict), None

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.values[name][step] = value

    def log_hyperparams(self, params):
        self.settings = params

    def __getitem__(self, name):
        return list(self.values[name].values())
