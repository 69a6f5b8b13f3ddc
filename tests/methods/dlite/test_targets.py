"""A drafter for a target that only transformers' own forward can run."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import lit_dlm
from lit_dlm import DLiteDrafter, UserError
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.model import Backbone
from lit_dlm.cli.commands.plan import Plan
from lit_dlm.data.word_problems import build_tokenizer
from lit_dlm.methods.dlite import ParallelHead, SingleStage
from lit_dlm.methods.dlite.rounds import Examples, Wanted
from lit_dlm.storage.transformer_files import mapped_layers
from tests.cli.lab import build_lab
from tests.cli.shell import curve, figures_of, refused, run, weights
from tests.methods.dlite.drafters import predictions
from tests.methods.dlite.targets import COMMON, FAMILIES, save_target
from tests.ranks.worker import execute
from tests.tiny import SIZES, chat, documents, random_tokens, whole_batch

SERVE_IT = "`export` the drafter, and serve it in vLLM or SGLang"
TEXTS = [random_tokens(length) for length in (9, 21, 6, 14)]
TAPS = [0, 2, 3]


def drafter_of(folder, **settings):
    return DLiteDrafter(folder, target_layers=TAPS, layers=1, head=ParallelHead(), recipe=SingleStage(), **settings)


def packed():
    return documents(*(chat([], text) for text in TEXTS))


@torch.no_grad()
def own_outputs(plain):
    """Each text on its own: the tapped states, and the logits."""
    outputs = [plain(torch.tensor([text]), output_hidden_states=True) for text in TEXTS]
    states = [torch.stack([out.hidden_states[layer + 1][0] for layer in TAPS], dim=1) for out in outputs]
    return torch.cat(states), torch.cat([out.logits[0] for out in outputs])


def assert_reads_as(model, plain):
    (features, logits), states = own_outputs(plain), model._reader(packed())
    torch.testing.assert_close(states.features, features, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(states.log_normaliser, logits.logsumexp(-1), atol=1e-4, rtol=0)
    assert states.best.equal(logits.argmax(-1))
    some = torch.arange(len(features)) % 7 == 3
    torch.testing.assert_close(
        model._reader(packed(), Wanted(some, some)).features, features[some], atol=1e-4, rtol=1e-4
    )


@pytest.mark.slow_if(lambda family: family not in ("qwen3_5_text", "gemma2"))
@pytest.mark.parametrize("family", FAMILIES)
def test_states_labels_and_losses_are_those_of_transformers(tmp_path, family, monkeypatch):
    monkeypatch.setattr(Backbone, "own_pass_tokens", 42)  # two passes, both padded
    plain, model = save_target(tmp_path, family), drafter_of(tmp_path, vocabulary_size=200)
    assert_reads_as(model, plain)

    rounds, _ = model._rounds(whole_batch(packed()))
    examples = Examples.of(packed(), rounds)
    ours = model._predict(model.drafter, examples, model._reader(packed()))
    theirs = own_outputs(plain)[1][examples.before.flatten()[examples.cells]]
    drafted = ours.features @ plain.lm_head.weight[:200].T  # with no cap or scale
    torch.testing.assert_close(ours.logits(ours.features), drafted)
    l1 = (F.pad(drafted.softmax(-1), (0, 130)) - theirs.softmax(-1)).abs().sum(-1)
    torch.testing.assert_close(ours.l1_to_target(), l1, atol=1e-4, rtol=0)
    kl = (theirs[:, :200].softmax(-1) * (theirs[:, :200].log_softmax(-1) - drafted.log_softmax(-1))).sum(-1)
    torch.testing.assert_close(ours.loss("kl"), kl, atol=1e-3, rtol=0)


@torch.no_grad()
def test_the_losses_count_a_bias_in_the_targets_head():
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model("phi", **{**SIZES, "vocab_size": 330})).eval()
    plain.lm_head.bias.normal_(std=2)
    model = DLiteDrafter(plain, tokenizer=build_tokenizer(), feature_count=1, layers=1, recipe=SingleStage())
    ours = predictions(model, TEXTS[1], [3])
    theirs = plain(torch.tensor([TEXTS[1]])).logits[0, 3:10].softmax(-1)
    l1 = (ours.logits(ours.features).softmax(-1) - theirs).abs().sum(-1)
    torch.testing.assert_close(ours.l1_to_target(), l1, atol=1e-4, rtol=0)


def test_it_scores_and_embeds_as_its_target_and_refuses_to_decode(tmp_path):
    plain = save_target(tmp_path / "target", "gemma2")
    drafter_of(tmp_path / "target").save(tmp_path / "drafter")
    model, context = lit_dlm.load(tmp_path / "drafter"), TEXTS[0]
    for score, tail in zip(model.score([context] * 2, TEXTS[2:]), TEXTS[2:], strict=True):
        logits = plain(torch.tensor([context + tail])).logits[0, len(context) - 1 : -1]
        assert score == pytest.approx(-F.cross_entropy(logits, torch.tensor(tail), reduction="sum").item(), abs=1e-3)
    means = [states.mean(0) for states in own_outputs(plain)[0][:, -1].split([len(text) for text in TEXTS])]
    torch.testing.assert_close(model.embed(TEXTS), torch.stack(means))
    for decode in (lambda: model.generate([context]), model.session, model.engine):
        with pytest.raises(UserError, match=f"gemma2 target, .* caps its logits. {SERVE_IT}"):
            decode()
    with pytest.raises(UserError, match=r"only Layout\.causal"):
        model.backbone(torch.arange(3), Layout.bidirectional(torch.arange(3), torch.tensor([3])))
    with pytest.raises(UserError, match="Cannot serve this gemma2 model"):
        lit_dlm.BlockDLM(tmp_path / "target")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss", "gemma2", "qwen3_moe"])
def test_layers_stay_in_bf16_until_training_and_nothing_is_rounded(tmp_path, family):
    plain = save_target(tmp_path, family, torch.bfloat16)
    with mapped_layers():
        model = drafter_of(tmp_path, normalise_inputs=False)
    assert model.backbone.transformer.model.layers[1].self_attn.q_proj.weight.dtype == torch.bfloat16
    loaded = drafter_of(tmp_path, normalise_inputs=False)
    assert (model.refers_to, model.drafter.embedding_scale) == (loaded.refers_to, loaded.drafter.embedding_scale)
    model.backbone.cast_weights(torch.float32)
    assert_reads_as(model, plain)


@pytest.mark.slow
def test_gpt_oss_is_unpacked_from_mxfp4(tmp_path):
    plain, stored = save_target(tmp_path, "gpt_oss", torch.bfloat16), load_file(tmp_path / "model.safetensors")
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).repeat(2) * torch.tensor([1, -1]).repeat_interleave(8)  # E2M1
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, _, outputs = stored.pop(name).shape
        codes, powers = torch.randint(16, (experts, outputs, 1, 32)), torch.randint(-5, -2, (experts, outputs, 1))
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        stored[f"{name}_scales"] = (powers + 127).byte()
        plain.get_parameter(name).data = (values[codes[:, :, 0]] * 2.0**powers).mT.contiguous()
    save_file(stored, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    assert_reads_as(drafter_of(tmp_path), plain)
    with mapped_layers():
        assert drafter_of(tmp_path).refers_to == drafter_of(plain, tokenizer=build_tokenizer()).refers_to
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "gptq"}}))
    with pytest.raises(UserError, match="cannot be a target: this checkpoint is quantised"):
        drafter_of(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("mamba", {}, "no context length"),
        ("minicpm3", {"dim_model_base": 8, "num_key_value_heads": 4}, "its logits are not its head's"),
    ],
)
def test_a_target_that_cannot_be_read_is_refused_by_name(tmp_path, family, settings, cause):
    sizes = {key: value for key, value in COMMON.items() if key != "head_dim"}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | settings)).save_pretrained(tmp_path)
    build_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"{family} model cannot be a target: .*{cause}"):
        drafter_of(tmp_path)


@pytest.mark.slow
def test_plan_divides_a_sharded_target_and_counts_its_own_attention(tmp_path):
    plain = save_target(tmp_path, "gpt_oss")
    flags = f"--config one_gpu/dlite --model.target {tmp_path} --model.feature_count 2 --data.max_length 4096"
    flags += " --config trainer/fsdp --trainer.devices 4 --data.batch_size 16 --trainer.accumulate_grad_batches 1"
    whole, sharded = (Plan.of([*flags.split(), f"--model.shard_target={on}"]).memory() for on in ("false", "true"))
    total, layer = (sum(x.numel() for x in part.parameters()) for part in (plain, plain.model.layers[0]))
    assert whole["weights"] - sharded["weights"] == pytest.approx(2 * total * 3 / 4)
    # Two of its four layers at once, and all that is outside them.
    assert sharded["gathered by FSDP"] - whole["gathered by FSDP"] == pytest.approx(2 * (total - 2 * layer))
    assert whole["temporaries"] == 2 * 4 * 4096**2 * (2 + 2 + 4)  # two documents in a pass, with four heads


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss"])
def test_the_commands_train_resume_and_validate_and_say_where_to_serve(tmp_path, family, monkeypatch, capsys):
    monkeypatch.chdir(build_lab(tmp_path))
    plain = save_target("target", family, torch.bfloat16)
    flags = "--config lab/dlite.yaml --model.target target --model.recipe SingleStage"
    run(f"prepare {flags} --workers 1")
    run(f"plan {flags}")
    planned = dict(line.split() for line in capsys.readouterr().out.splitlines()[1:3])
    total, trained = (int(planned[key].replace(",", "")) for key in ("parameters", "trained"))
    assert total - trained == sum(x.numel() for name, x in plain.named_parameters() if "visual" not in name)

    run(f"fit {flags} --trainer.default_root_dir straight")
    assert SERVE_IT in capsys.readouterr().err
    assert execute("", f"fit {flags} --trainer.default_root_dir resumed", "signalled 15 2")["status"] == 143
    run(f"fit {flags} --trainer.default_root_dir resumed")
    assert "Resuming" in capsys.readouterr().err
    torch.testing.assert_close(weights("resumed"), weights("straight"), atol=0, rtol=0)
    figures = figures_of(["validate", "--ckpt_path", "straight"])
    assert figures["val/l1"] == pytest.approx(curve("straight", "val/l1")[4])
    rounded = figures_of(["validate", "--ckpt_path", "straight", "--trainer.precision", "bf16-mixed"])
    assert rounded["val/l1"] == pytest.approx(figures["val/l1"], rel=0.1)

    Path("target/model.safetensors").unlink()  # all of these are refused before a weight is read
    for command in ("generate straight Hi", "test --ckpt_path straight", "predict --ckpt_path straight"):
        assert SERVE_IT in refused(command, capsys)
    assert SERVE_IT in refused("serve straight --port 0", capsys)
    for command in ("fit", "plan", "prepare"):
        assert "Cannot serve this" in refused(f"{command} --config lab/dlm.yaml --model.backbone target", capsys)
