"""The adapter of a sharded run."""

import pytest

import lit_dlm
from lit_dlm import Autoregressive
from tests.cli.exporting.test_adapters import TIED, assert_exact, assert_loads_as, by_the_card
from tests.cli.lab import build_lab
from tests.cli.shell import run
from tests.ranks.worker import job
from tests.tiny import tiny

pytestmark = pytest.mark.slow


def test_a_sharded_checkpoint_gives_an_exact_adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(lab := build_lab(tmp_path))
    tiny(Autoregressive, "llama", TIED).save("tied")
    fit = (
        "fit --config lab/dlm.yaml --config trainer/fsdp --trainer.devices 2 --model.backbone tied --model.lora.rank 2"
    )
    ways = {"all": "", "only": "--model.lora.adapters_only true --trainer.precision bf16-mixed"}
    job(lab, {name: [f"{fit} {flags} --trainer.default_root_dir {name}"] for name, flags in ways.items()})
    for name in ways:
        assert list(lab.glob(f"{name}/checkpoints/*.shards-*"))
        run(f"export {name} {name}-adapter --layout peft")
        model = lit_dlm.load(name, device="cpu")
        assert_exact(model, by_the_card(f"{name}-adapter"))
        assert_loads_as(model, f"{name}-adapter")
