"""The `plan` command, on config.json files alone."""

import json
import math
import re
from pathlib import Path

import pytest
import yaml

from lit_dlm import Autoregressive
from lit_dlm.cli.commands.plan import Plan
from tests.cli.shell import refused, run
from tests.costs.published import write_configs
from tests.tiny import ROOT

FSDP = ["--config", "trainer/fsdp"]
LARGE = sorted(path for folder in ("paper", "one_gpu") for path in (ROOT / "configs" / folder).glob("*.yaml"))
# Qwen3-8B, from its sizes: q and o, k and v, the MLP, two norms and those of q and k.
LAYER = 2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 12288 + 2 * 4096 + 2 * 128
TABLE = 151936 * 4096
QWEN3_8B = 36 * LAYER + 2 * TABLE + 4096


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    write_configs(folder)
    return folder


@pytest.fixture(autouse=True)
def beside_the_models(hub, monkeypatch):
    monkeypatch.chdir(hub)


def printed(command, capsys):
    run(f"plan {command}")
    return dict(re.findall(r"^  (\S.*?)  +(.*)$", capsys.readouterr().out, re.MULTILINE))


def figure(rows, name):
    return float(rows[name].split()[0].replace(",", ""))


@pytest.mark.slow_if(lambda config: config.parent.name == "paper" and not config.stem.endswith(("8b", "_8")))
@pytest.mark.parametrize("config", LARGE, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_large_config_fits_its_card_before_any_run_exists(config):
    on_cluster = config.parent.name == "paper"
    plan = Plan.of(["--config", str(config), *FSDP * on_cluster])
    assert sum(plan.memory().values()) < 0.9 * (80e9 if on_cluster else 24e9)
    assert plan.run.batch_size % (plan.run.ranks * plan.run.accumulation) == 0
    assert plan.run.max_steps is None or plan.run.steps(plan.length) == plan.run.max_steps
    assert not Path("runs").exists()


def test_the_report_follows_the_formulas_for_next_token_training(capsys):
    rows = printed(
        "--model lit_dlm.Autoregressive --model.backbone Qwen/Qwen3-8B --data.max_length 2048 --data.batch_size 64 "
        "--data.token_budget 1e10 --trainer.devices 8 --trainer.num_nodes 2 --config trainer/fsdp "
        "--gpu A100 --efficiency 0.5",
        capsys,
    )
    assert figure(rows, "parameters") == figure(rows, "trained") == QWEN3_8B
    assert round(QWEN3_8B / 1e9, 1) == 8.2  # as its model card says
    root = QWEN3_8B - 35 * LAYER
    for part, size in {
        "weights": 4 * QWEN3_8B / 8,
        "gradients": 4 * QWEN3_8B / 8,
        "Adam's state": 8 * QWEN3_8B / 8,
        "gathered by FSDP": 8 * root + (2 * 2 + 4) * LAYER,
        "FSDP's buffers": 4 * (root + LAYER),
    }.items():
        assert figure(rows, part) == pytest.approx(size / 2**30, abs=0.01)
    assert "DOES NOT FIT" in rows["total"]
    assert figure(rows, "steps") == round(1e10 / (64 * 2048))
    # 6 N for the matrices, and 12 L H T / 2 for causal attention.
    per_token = 6 * (QWEN3_8B - TABLE) + 6 * 36 * 4096 * 2048
    assert figure(rows, "GFLOPs per token") == pytest.approx(per_token / 1e9, rel=0.005)
    hours = 1e10 * per_token / (0.5 * 312e12) / 3600
    assert figure(rows, "GPU-hours") == pytest.approx(hours, rel=0.005)


def test_a_frozen_target_is_whole_in_bf16_and_epochs_need_the_size_of_the_data(capsys):
    rows = printed("--config paper/dlite_qwen3_8b --config trainer/fsdp --examples 1000", capsys)
    trained = figure(rows, "trained")
    assert figure(rows, "parameters") - trained == QWEN3_8B
    assert figure(rows, "weights") == pytest.approx((2 * QWEN3_8B + 4 * trained / 8) / 2**30, abs=0.01)
    assert figure(rows, "steps") == math.ceil(16 * 1000 / 256)
    assert "--examples" in printed("--config one_gpu/dlite", capsys)["steps"]


@pytest.mark.parametrize(("accelerator", "mib"), [("cpu", 64), ("auto", 1024)])
def test_a_gpu_gets_larger_chunks_of_logits(accelerator, mib):
    plan = Plan.of(["--config", "one_gpu/autoregressive", "--trainer.accelerator", accelerator])
    work = plan.model.costs.logits(4096, 1, gradient=False, tensors=1)
    assert work.passing_bytes / 2**20 == pytest.approx(mib, rel=0.01)


def test_ranks_that_split_a_sequence_share_its_activations_and_take_as_long(capsys):
    command = "--config paper/block_dlm_qwen3_8b --config trainer/fsdp --trainer.accumulate_grad_batches"
    alone, split = (printed(f"{command} {4 * n} --trainer.strategy.ranks_per_sequence {n}", capsys) for n in (1, 4))
    assert split["passes on a GPU"] == "16, of 1 × 4,096 tokens, split among 4"
    assert 0.25 < figure(split, "activations") / figure(alone, "activations") < 0.35
    assert split["GPU-hours"] == alone["GPU-hours"]


def test_a_drafters_memory_at_128k_tokens_grows_by_little_more_than_the_targets_cache():
    flags = "--config paper/dlite_qwen3_8b --config trainer/fsdp --model.recipe SingleStage --data.batch_size 32"
    flags += " --model.config_overrides.max_position_embeddings 131072 --data.max_length"
    short, long = (sum(Plan.of([*flags.split(), str(n)]).memory().values()) for n in (8192, 131072))
    assert 0.5 < (long - short) / (131072 * 36 * 2 * 1024 * 2) < 1.1
    assert long < 0.9 * 80e9


def test_ddp_holds_everything_on_every_rank_and_its_buckets_too():
    plan = Plan.of(["--config", "paper/block_dlm_qwen3_8b"])
    parts = plan.memory()
    assert [parts[name] / QWEN3_8B for name in ("weights", "gradients", "Adam's state", "DDP's buckets")] == [
        4,
        4,
        8,
        4,
    ]


def test_a_run_that_has_only_begun_is_planned_from_its_config(tmp_path):
    config = yaml.safe_load((ROOT / "configs/one_gpu/sigma.yaml").read_text())
    config["model"]["init_args"]["latent_size"] = 5
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    total, trained = Plan.of(["--config", "paper/sigma_3b_sft", "--model.backbone", str(tmp_path)]).parameters()
    assert total - trained == 151936 * 5 + 3 * 1024 + 2  # the geometry: E, the schedule's units and its endpoints


class Outsider(Autoregressive):
    def __init__(self, backbone: str, smoothing: float = 0.1):
        raise AssertionError("`plan` builds no method")


def test_a_method_from_outside_plans_as_next_token_training(tmp_path, monkeypatch, capsys):
    (tmp_path / "outside.py").write_text(f"from {__name__} import Outsider\n")
    monkeypatch.syspath_prepend(tmp_path)
    run("plan --model outside.Outsider --model.backbone Qwen/Qwen3-8B --trainer.max_steps 3")
    report = capsys.readouterr().out
    assert f"{QWEN3_8B:,}" in report
    assert "Outsider costs what next-token training does." in report


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpu T4", "--gpu: invalid choice"),
        ("--efficiency 40", "--efficiency must be above 0 and at most 1"),
        ("--model.backbone runs/nowhere", "no such file or folder"),
        ("--model.backbone Qwen/Qwen3-8B", "must be a SigmaContinuous"),
        ("--model.steps 0", "steps must be at least 1"),
        ("--trainer.strategy deepspeed", "not trainer.strategy deepspeed"),
        ("--config trainer/fsdp --trainer.strategy.shard_size 3", "does not divide the 16 ranks"),
        ("--trainer.max_steps -1 --data.token_budget null", "the run has no end"),
    ],
)
def test_bad_input_is_named(flags, cause, capsys):
    assert cause in refused(f"plan --config paper/pdd_4 {flags}", capsys)


def test_a_config_cannot_start_from_itself(tmp_path, capsys):
    config = tmp_path / "loop.yaml"
    model = {"class_path": "lit_dlm.Autoregressive", "init_args": {"backbone": str(config)}}
    config.write_text(json.dumps({"model": model, "trainer": {"max_steps": 1}}))
    assert "starts from its own run" in refused(f"plan --config {config}", capsys)


def test_the_help_is_its_own(capsys):
    with pytest.raises(SystemExit) as stop:
        run("plan --help")
    assert stop.value.code == 0
    assert "needs no weights, data or GPU" in " ".join(capsys.readouterr().out.split())
