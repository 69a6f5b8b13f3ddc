"""Every shipped config takes a step, with stand-ins for its model, its data and its cluster, and nothing else."""

import json
import math

import pytest
import torch
import yaml

from lit_dlm import Autoregressive, SigmaContinuous
from lit_dlm.config.files import default_run_folder
from lit_dlm.config.parsed import Parsed
from lit_dlm.runs.setting_up import set_up
from tests.tiny import ROOT, write_rows

CONFIGS = ROOT / "configs"
NOT_FOR_FIT = {"demo.yaml", "trainer", "studies", "suites", "sweeps"}
SHIPPED = sorted(path for path in CONFIGS.rglob("*.yaml") if not {path.name, path.parent.name} & NOT_FOR_FIT)
# A drafter of the papers reads up to 14 layers.
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
DEPTHS = {"backbone": 2, "target": 14}
# The config that each overlay of callbacks goes on. One that is named for a method goes on that method's.
ABLATED = {"block_size": "block_dlm", "half_life": "block_dlm", "any_setting": "block_dlm"}
ABLATED |= {"susreg": "sigma", "kv_window": "dlite"}
# These differ from another config in sizes or a few values.
VARIANTS = ("small/", "paper/block_dlm_qwen3", "paper/dlite_qwen3_8b", "paper/pdd_8", "paper/sigma_8b")
VARIANTS += ("tiny/dlite_", "tiny/pdd_", "tiny/sigma_", "tiny/block_dlm_", "tiny/autoregressive_")


def read(path):
    return yaml.safe_load(path.read_text())


def label(path):
    return f"{path.parent.name}/{path.stem}"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The seed matters: one random target in six predicts nothing in the draft vocabulary, and gives no gradient."""
    folder = tmp_path_factory.mktemp("stand_ins")
    for key, depth in DEPTHS.items():
        Autoregressive("builtin:qwen3", config_overrides={**SIZES, "num_hidden_layers": depth}).save(folder / key)
    SigmaContinuous(str(folder / "backbone")).save(folder / "sigma")
    return folder


def stand_in_model(name, key, lab):
    """The run of another config must be that of a shipped one. A Sigma stands in for a Sigma."""
    if name.startswith(("runs/", "configs/")):
        [earlier] = [path for path in SHIPPED if name in (str(default_run_folder(path)), str(path.relative_to(ROOT)))]
        if read(earlier)["model"]["class_path"] == "lit_dlm.SigmaContinuous":
            return str(lab / "sigma")
    return str(lab / key)


def stand_in_data(folder, field=None):
    folder.mkdir(exist_ok=True)
    pairs = [(f"Ann has {a} pens , buys {b} .", f"{a} + {b} = {a + b}") for a in range(4) for b in range(3)]
    rows = [{field: " ".join(pair)} if field else {"question": pair[0], "answer": pair[1]} for pair in pairs]
    write_rows(folder / "rows.jsonl", rows)
    return str(folder)


@pytest.mark.slow_if(lambda path: label(path).startswith(VARIANTS))
@pytest.mark.parametrize("path", SHIPPED, ids=label)
def test_a_shipped_config_takes_a_step(path, lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = [CONFIGS / "small" / "dlite.yaml", path] if path.parent.name == "baselines" else [path]
    flags = ["--trainer.fast_dev_run", "true"]
    if path.parent.name == "callbacks":
        layers = [CONFIGS / "tiny" / f"{ABLATED.get(path.stem, path.stem)}.yaml", path]
        flags += ["--model.sampler.max_new_tokens", "3"]
    config = read(layers[0])
    init_args, train = config["model"]["init_args"], config["data"]["train"]
    key = "target" if "target" in init_args else "backbone"
    if isinstance(train, list):
        train = [
            {**entry, "source": stand_in_data(lab / f"{index}-{entry.get('text_field')}", entry.get("text_field"))}
            for index, entry in enumerate(train)
        ]
    stand_ins = {
        "model": {"init_args": {key: stand_in_model(init_args[key], key, lab)}},
        "data": {"train": train if isinstance(train, list) else stand_in_data(lab / "chat"), "val": None},
        "trainer": {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "accumulate_grad_batches": 1},
    }
    stand_ins["data"] |= {"batch_size": 2, "max_length": 64}
    (tmp_path / "stand_ins.yaml").write_text(json.dumps(stand_ins))
    configs = [part for layer in (*layers, "stand_ins.yaml") for part in ("--config", str(layer))]
    ready = set_up(Parsed(["fit", *configs, *flags]))
    with torch.compiler.set_stance("force_eager"):  # compiling has its own tests
        ready.training().try_out()
    trainer = ready.model.trainer
    assert trainer.global_step == 1
    assert math.isfinite(trainer.callback_metrics["train/loss"])
    assert 0 < trainer.callback_metrics["train/gradient_norm"] < math.inf


@pytest.mark.parametrize("path", [path for path in SHIPPED if path.parent.name == "paper"], ids=label)
def test_a_paper_config_says_whose_each_value_is_and_trains_no_other_first(path):
    settings = [line for line in path.read_text().splitlines() if not line.lstrip().startswith("#")]
    values = [line for line in settings if not line.endswith(":") and "class_path: lit_dlm." not in line]
    assert [line for line in values if "  # paper" not in line and "  # ours" not in line] == []
    assert [line for line in values if ".yaml" in line] == []


def test_the_control_has_the_data_and_optimiser_of_the_conversions():
    control, *others = (read(CONFIGS / "one_gpu" / f"{name}.yaml") for name in ("autoregressive", "block_dlm", "sigma"))
    for other in others:
        assert other["data"] == control["data"]
        for key in ("backbone", "optimizer"):
            assert other["model"]["init_args"][key] == control["model"]["init_args"][key]
