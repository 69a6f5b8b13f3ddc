"""`plan`'s figures against real modules, counted products and measured steps."""

from pathlib import Path

import pytest
import torch
import yaml
from torch.utils.flop_counter import FlopCounterMode

from lit_dlm import Autoregressive, SigmaContinuous
from lit_dlm.backbone import losses
from lit_dlm.backbone.linear import Linear
from lit_dlm.cli.commands.plan import Plan
from lit_dlm.config.parsed import Parsed
from lit_dlm.runs.setting_up import set_up
from lit_dlm_kernels.spans import visible_keys
from tests.costs.measuring import estimated_and_measured, random_text
from tests.tiny import chat, documents, random_tokens, whole_batch

SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "vocab_size": 1024}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TIED = {**SIZES, "tie_word_embeddings": True}
DRAFTER = {"target": "ar", "feature_count": 3, "layers": 2, "anchors": 64}
SINGLE = {"class_path": "SingleStage", "init_args": {"loss": "kl"}}
MODELS = {
    "autoregressive": ("Autoregressive", {"backbone": "builtin:qwen2", "config_overrides": TIED}),
    "LoRA": ("Autoregressive", {"backbone": "ar", "lora": {"rank": 4}}),
    "adapters only": ("BlockDLM", {"backbone": "ar", "lora": {"rank": 4, "adapters_only": True}}),
    "BlockDLM": ("BlockDLM", {"backbone": "ar", "activation_checkpointing": True}),
    "selective": ("BlockDLM", {"backbone": "ar", "activation_checkpointing": "selective"}),
    "joint": (
        "BlockDLM",
        {"backbone": "ar", "attention": {"class_path": "CausalPrefix", "init_args": {"fully_masked": 0.5}}},
    ),
    "distilling": (
        "BlockDLM",
        {"backbone": "ar", "masking": "DecodeOrderMasking", "distilling": {"masked_share": 0.3, "complement": True}},
    ),
    "draft adapters": (
        "BlockDLM",
        {"backbone": "ar", "attention": "CausalPrefix", "draft_rank": 8, "sampler": "Sampler"},
    ),
    "Sigma": (
        "SigmaContinuous",
        {"backbone": "ar", "self_conditioning": 1.0, "prefix_dropout": 0.0, "susreg": {"directions": 16}},
    ),
    "Sigma's SFT": ("SigmaContinuous", {"backbone": "sigma", "self_conditioning": 0.0}),
    "PDD": ("PDDStudent", {"backbone": "sigma", "fine_steps": 8, "head_size": 8, "lora": {"rank": 4}}),
    "DLite": ("DLiteDrafter", {**DRAFTER, "head": {"rank": 16}}),
    "narrow drafter": (
        "DLiteDrafter",
        {**DRAFTER, "width": 32, "vocabulary_size": 300, "head": "RefiningHead", "recipe": SINGLE},
    ),
    "DSpark-like": (
        "DLiteDrafter",
        {**DRAFTER, "history": "all", "composition": "none", "head": "MarkovHead", "recipe": SINGLE},
    ),
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    Autoregressive("builtin:qwen3", config_overrides=SIZES).save(folder / "ar")
    SigmaContinuous(str(folder / "ar"), block_size=8, latent_size=4).save(folder / "sigma")
    random_text(folder / "text", 4000)
    return folder


@pytest.fixture(autouse=True)
def in_lab(lab, monkeypatch):
    monkeypatch.chdir(lab)
    # Chunks in the proportion that they have to a real model's passes.
    monkeypatch.setattr(losses, "LOGITS_PER_CHUNK", 2**16)


def arguments(name, *more):
    method, init_args = MODELS[name]
    config = {
        "model": {"class_path": f"lit_dlm.{method}", "init_args": init_args},
        "data": {"train": "text", "max_length": 128, "batch_size": 4, "val_size": 1},
        "trainer": {"accelerator": "cpu", "max_steps": 2, "accumulate_grad_batches": 2, "enable_progress_bar": False},
    }
    Path("config.yaml").write_text(yaml.safe_dump(config))
    return ["--config", "config.yaml", *more]


def counted_flops(model, whole, monkeypatch):
    """torch counts the matmuls. Attention is counted by its visible pairs, which torch would round up to tiles."""

    def attention(times):
        def count(q, k, v, ranges, *_, **__):
            return times * 4 * int(visible_keys(ranges, k.shape[2]).sum()) * q.shape[1] * q.shape[3]

        count._get_raw = True
        return count

    def backward(d_out, q, k, v, out, log_sum_exp, ranges, *_, **__):
        return attention(2)(q, k, v, ranges)

    backward._get_raw, operators = True, torch.ops.lit_dlm
    counts = {operators.span_attention_forward: attention(1), operators.span_attention_inference: attention(1)}
    monkeypatch.setattr(Linear, "forward", torch.nn.Linear.forward)  # torch does not count our faster matmuls
    monkeypatch.setattr("lit_dlm.backbone.linear.has_one_dnn", lambda: False)
    monkeypatch.setattr("lit_dlm.backbone.decoders.cpu.has_kernels", lambda: False)
    with FlopCounterMode(
        display=False, custom_mapping=counts | {operators.span_attention_backward: backward}
    ) as counter:
        model(whole_batch(whole))["loss"].backward()
    return sum(flops for name, flops in counter.get_flop_counts()["Global"].items() if "dot_product" not in str(name))


@pytest.mark.slow_if(lambda name: name in ("adapters only", "Sigma's SFT", "narrow drafter", "DSpark-like"))
@pytest.mark.slow_if(lambda name: name in ("selective", "joint", "distilling", "draft adapters"))
@pytest.mark.parametrize("name", MODELS)
def test_parameters_and_flops_are_those_of_the_real_module(name, monkeypatch):
    plan, model = Plan.of(arguments(name)), set_up(Parsed(["fit", *arguments(name)])).model
    sizes = [(weight.numel(), weight.requires_grad) for weight in model.parameters()]
    assert plan.parameters() == (sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains))

    whole = documents(*(chat(random_tokens(30), random_tokens(length)) for length in (50, 130, 71)))
    for stage in plan.model.costs.stages():
        with monkeypatch.context() as patch:
            patch.setattr(type(model), "stage", stage, raising=False)
            work = plan.model.costs.work(whole, stage)
            counted = counted_flops(model, whole, patch)
            assert work.flops + work.repeated_flops == pytest.approx(counted, rel=0.03)


@pytest.mark.slow_if(lambda name: name in ("adapters only", "selective", "Sigma", "PDD", "DLite"))
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *((name, "32-true") for name in ("autoregressive", "Sigma")),
        *((name, "bf16-mixed") for name in ("adapters only", "BlockDLM", "selective", "PDD", "DLite")),
    ],
)
def test_the_memory_estimate_is_near_the_peak_of_real_steps(name, precision):
    stages = ["--trainer.max_steps", "3"] * (name == "DLite")
    estimated, measured = estimated_and_measured(arguments(name, "--trainer.precision", precision, *stages))
    assert estimated == pytest.approx(measured, rel=0.1)
