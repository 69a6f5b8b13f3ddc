"""Does Sigma learn as well with its head's matmul in bf16? `python -m benchmarks.bf16_head [--jobs N]`.

The backbone stays in fp32 in both arms, so that only the head varies. At score temperature 1 the tiny model is further
from its ceiling, so a loss shows sooner.
"""

import argparse

import torch
from lightning import Callback, LightningModule, Trainer

import lit_dlm
from lit_dlm.console import set_up_console

STUDY = {
    "title": "Sigma's head in bf16",
    "base": "tiny/sigma",
    "seeds": [0, 1, 2, 3, 4],
    "set": {"test.data.batch_size": 128},
    "grid": {
        "head": {"fp32": {}, "bf16": {"trainer.callbacks": [{"class_path": "benchmarks.bf16_head.HeadInBf16"}]}},
        "model.sampler.score_temperature": [0.4, 1.0],
    },
    "measures": ["accuracy", "val/bound"],
    "figure": {"kind": "bars"},
}


class HeadInBf16(Callback):
    """Trains a Sigma's head, and nothing else, as `bf16-mixed` does."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        in_bf16, denoiser = torch.autocast(pl_module.device.type, torch.bfloat16), pl_module.get_submodule("denoiser")
        for name in ("errors", "rounded_head"):
            setattr(denoiser, name, in_bf16(getattr(denoiser, name)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    set_up_console()
    print(lit_dlm.sweep(STUDY, jobs=parser.parse_args().jobs, output="runs/sweeps/bf16_head").report())


if __name__ == "__main__":
    main()
