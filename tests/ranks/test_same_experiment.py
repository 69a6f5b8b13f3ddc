"""However a step is divided, it is the step that one process takes."""

import json
from pathlib import Path

import pytest
import torch

from tests.cli.lab import METHODS
from tests.cli.shell import curve, events, weights
from tests.ranks.worker import execute, job

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("same_experiment")]

DDP = "--trainer.devices 2"
FSDP = "--trainer.devices 2 --config trainer/fsdp"
# With one example in a step, rank 0 has nothing to score. Eight steps pass through all of a drafter's stages.
BATCHES = (1, 5)
ON_TWO = {"ddp": DDP, "fsdp": FSDP}
FURTHER = {
    "accumulating": f"{FSDP} --trainer.accumulate_grad_batches 2 --model.activation_checkpointing true",
    "compiled": f"{FSDP} --model.torch_compile true --model.activation_checkpointing selective",
}
SPLIT = f"{FSDP} --trainer.strategy.ranks_per_sequence 2"
CONVERSIONS = [method for method in METHODS if method != "dlite"]
HYBRID = "--trainer.devices 4 --config trainer/fsdp --trainer.strategy.shard_size 2"
ON_ONE = {"one": "", "accumulation": "--trainer.accumulate_grad_batches 3"}
VARIANTS = {
    "tied": ("ar", "--model.config_overrides.tie_word_embeddings true"),
    "lora": ("dlm", "--model.lora.rank 2"),
}
CAUSAL = "--model.attention CausalPrefix"
BEYOND_THE_PAPERS = {
    "joint": ("dlm", f"{CAUSAL} --model.attention.fully_masked 0.3"),
    "adapters": ("dlm", f"{CAUSAL} --model.draft_rank 2 --model.sampler SelfSpeculativeSampler"),
    "distilling": ("dlm", f"{CAUSAL} --model.distilling.complement true --model.masking DecodeOrderMasking"),
    "dpace": ("dlite", "--model.position_weights dpace"),
}
IN_BF16 = "--trainer.precision bf16-mixed"


def fit(method, batch, way, flags):
    name = f"{method}-{batch}-{way}"
    steps = "--trainer.max_steps 8 --trainer.val_check_interval 3"
    command = f"fit --config lab/{method}.yaml --data.batch_size {batch} {steps} --trainer.default_root_dir {name}"
    return name, [f"{command} {flags}", "sgd", "gradients", "layout", "without_inductor"]


@pytest.fixture(scope="module")
def trained(lab):
    on_one = [fit(m, b, *way) for m in METHODS for b in BATCHES for way in ON_ONE.items()]
    on_two = [fit(m, b, *way) for m in METHODS for b in BATCHES for way in ON_TWO.items()]
    on_two += [fit(m, 5, *way) for m in METHODS for way in FURTHER.items()]
    on_two += [fit(m, 5, f"{way}-bf16", f"{flags} {IN_BF16}") for m in METHODS for way, flags in ON_TWO.items()]
    for variant, (method, flags) in VARIANTS.items():
        on_one.append(fit(method, 5, f"{variant}-one", flags))
        on_two.append(fit(method, 5, variant, f"{FSDP} {flags}"))
    reports = job(lab, dict(on_two)) | {name: [execute(name, *entry)] for name, entry in on_one}
    for name, report in reports.items():
        assert not any(rank["status"] for rank in report), (name, report)
    return reports


def assert_same(name, reference, tolerance=1e-5):
    for tag in events(reference).Tags()["scalars"]:
        if "per_second" not in tag:
            assert curve(name, tag) == pytest.approx(curve(reference, tag), rel=tolerance, abs=tolerance), tag
    ours, expected = torch.load(f"{name}.pt"), torch.load(f"{reference}.pt")
    assert len(ours) == 8
    for step, expected_step in zip(ours, expected, strict=True):
        # One process frees a drafter's teacher when that is done.
        pairs = [(a, b) for a, b in zip(step, expected_step, strict=True) if a.numel() and b.numel()]
        a, b = (torch.cat([grad.flatten() for grad in side]) for side in zip(*pairs, strict=True))
        assert 0 < b.norm() < torch.inf
        assert (a - b).norm() <= tolerance * b.norm()
    torch.testing.assert_close(weights(name), weights(reference), atol=tolerance, rtol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("batch", "way"), [*((b, w) for b in BATCHES for w in (*ON_TWO, "accumulation")), *((5, w) for w in FURTHER)]
)
def test_losses_gradients_and_weights_are_those_of_one_process(trained, method, batch, way):
    assert_same(f"{method}-{batch}-{way}", f"{method}-{batch}-one")


@pytest.mark.parametrize("variant", VARIANTS)
def test_tied_embeddings_and_adapters_are_sharded_and_saved_alike(trained, variant):
    name = f"{VARIANTS[variant][0]}-5-{variant}"
    assert_same(name, f"{name}-one")
    assert ("lm_head.weight" in weights(name)) == (variant != "tied")


@pytest.mark.parametrize("batch", BATCHES)
def test_the_settings_beyond_the_papers_train_as_in_one_process(lab, batch):
    runs = [(method, batch, name, flags) for name, (method, flags) in BEYOND_THE_PAPERS.items()]
    on_two = {
        fit(method, batch, name, flags)[0]: dict(
            fit(method, batch, f"{name}-{way}", f"{flags} {ON_TWO[way]}") for way in ON_TWO
        )
        for method, batch, name, flags in runs
    }
    reports = job(lab, {name: entry for entries in on_two.values() for name, entry in entries.items()})
    assert not any(rank["status"] for report in reports.values() for rank in report), reports
    for alone, entry in (fit(*run) for run in runs):
        execute(alone, *entry)
        for name in on_two[alone]:
            assert_same(name, alone)


def test_a_sequence_that_is_split_among_two_ranks_trains_as_in_one_process(trained, lab):
    runs = [(method, 5, "split", SPLIT) for method in CONVERSIONS]
    runs += [("dlm", 1, "split", f"{SPLIT} --model.activation_checkpointing selective --model.torch_compile true")]
    runs += [("sigma", 1, "split", f"{SPLIT} --model.activation_checkpointing selective")]
    adapters = BEYOND_THE_PAPERS["adapters"][1]
    refused = fit("dlite", 5, "split", SPLIT)
    reports = job(
        lab, dict([*(fit(*run) for run in runs), fit("dlm", 5, "drafts-split", f"{SPLIT} {adapters}"), refused])
    )
    assert "DLiteDrafter cannot split a sequence" in reports.pop(refused[0])[0]["output"]
    assert not any(rank["status"] for report in reports.values() for rank in report), reports
    for method, batch, *_ in runs:
        assert_same(f"{method}-{batch}-split", f"{method}-{batch}-one")
    alone, entry = fit("dlm", 5, "drafts-one", adapters)
    execute(alone, *entry)
    assert_same("dlm-5-drafts-split", alone)


def test_two_copies_of_two_shards_train_as_one_process_and_store_one_copy(trained, lab):
    split = dict(fit("sigma", 5, f"among-{n}", f"{HYBRID} --trainer.strategy.ranks_per_sequence {n}") for n in (2, 4))
    job(lab, dict(fit(method, 5, "hybrid", HYBRID) for method in METHODS) | split, count=4)
    for name in split:  # with four, there are more ranks than key heads
        assert_same(name, "sigma-5-one")
    for method in METHODS:
        assert_same(f"{method}-5-hybrid", f"{method}-5-one")
        assert len(list(lab.glob(f"{method}-5-hybrid/checkpoints/*/*"))) == 2


@pytest.mark.parametrize("method", METHODS)
def test_samples_during_validation_are_those_of_one_process(trained, method):
    def samples(way):
        found = events(f"{method}-5-{way}").Tensors("samples/0/text_summary")
        return [(event.step, event.tensor_proto.string_val[0]) for event in found]

    assert [step for step, _ in samples("one")] == [3, 6, 8]
    assert samples("fsdp") == samples("ddp") == samples("one")


@pytest.mark.parametrize("method", METHODS)
def test_in_bf16_the_first_gradient_is_close_to_that_in_fp32(trained, method):
    exact, *rounded = (
        torch.cat([grad.float().flatten() for grad in torch.load(f"{method}-5-{way}.pt")[0]])
        for way in ("one", "ddp-bf16", "fsdp-bf16")
    )
    for gradient in rounded:
        assert 0.98 < torch.cosine_similarity(gradient, exact, dim=0) < 1
    assert {tensor.dtype for tensor in weights(f"{method}-5-fsdp-bf16").values()} <= {torch.float32, torch.int64}


@pytest.mark.parametrize("method", METHODS)
def test_a_rank_holds_half_of_each_weight_and_frozen_models_in_bf16(trained, method):
    for name, (dtype, share) in json.loads(Path(f"{method}-5-fsdp-bf16.json").read_text()).items():
        frozen = method in ("pdd", "dlite") and name.startswith("backbone.") and ".lora_" not in name
        assert dtype == ("torch.bfloat16" if frozen else "torch.float32"), name
        assert share == (1 if frozen and method == "dlite" else pytest.approx(0.5, abs=0.08)), name


def test_a_normal_run_prints_once_and_warns_of_nothing_but_the_export(trained):
    for name, (first, *others) in trained.items():
        warnings = [line for line in first["output"].splitlines() if "warning" in line.lower()]
        # No layout holds a drafter of the default settings.
        assert ["`export` will refuse" in line for line in warnings] == [True] * name.startswith("dlite"), name
        assert not any(other["output"] for other in others), name
