"""The layout of NVIDIA's Sigma models, on tiny files."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from scipy.interpolate import BPoly
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import lit_dlm
from lit_dlm import LoRA, PDDStudent, Sampler, SigmaContinuous, UserError
from lit_dlm.backbone.decoders import cpu, gpu
from lit_dlm.backbone.layout import Layout
from lit_dlm.engine.row import make_requests
from lit_dlm.methods.sigma import DiffusionSampler, SpeculativeSampler
from lit_dlm.storage.sources import open_source
from tests.cli.shell import curves, refused, run, weights
from tests.kernels.harness import DEVICE
from tests.methods.sigma.models import sigma_model
from tests.methods.sigma.released import BLOCK, ENDPOINTS, ROPE, H, Release, V
from tests.tiny import chat, documents, random_tokens, read_rows, whole_batch, write_rows

PROMPT = random_tokens(9)
DISTILLED = {"native_family": "phased_dmd", "native_nfe": 2}
NO_HEAD = {"include_ar_head": False}, {"ar_head.weight": None}
APART = {
    "gamma_bounds.endpoint_values": None,
    "gamma_bounds.gamma_0": torch.tensor(ENDPOINTS[0]),
    "gamma_bounds.gamma_1": torch.tensor([ENDPOINTS[1]]),
}
NO_TIME = {"replaid_disable_time_conditioning": True}
CASES = {
    "recommended settings": ({}, {}),
    "distilled": (DISTILLED, {}),
    "endpoints apart": (DISTILLED | {"schedule_parameterization": None}, APART),
    "no head": (DISTILLED | NO_HEAD[0], NO_HEAD[1]),
    "no self-conditioning": (DISTILLED | {"replaid_selfcond": False}, {}),
    "no output prior": (DISTILLED | {"replaid_disable_output_prior": True}, {}),
    "no time": (DISTILLED | NO_TIME, {}),
    "no time, nor its weight": (DISTILLED | NO_TIME, {"replaid_gamma_linear.weight": None}),
}


def load(release, **settings):
    return lit_dlm.load(release.folder, device="cpu", **settings)


def readouts(model):
    """The logits that two blocks are read from, under the model's own settings."""
    seen = []

    class Spy(DiffusionSampler):
        def choose(self, logits, uniform):
            seen.append(logits)
            return super().choose(logits, uniform)

    model.generate([PROMPT], sampler=Spy(**vars(model.sampler)), seed=0, max_new_tokens=2 * BLOCK)
    return torch.cat(seen)


@pytest.mark.slow_if(lambda case: case != "distilled")
@pytest.mark.parametrize("case", CASES)
def test_a_release_decodes_as_its_formulas_say_and_the_same_once_saved(tmp_path, case):
    release = Release(tmp_path / "theirs", *CASES[case])
    expected = release.generate(PROMPT, 2, torch.Generator().manual_seed(make_requests([PROMPT], 0)[0].seed))
    model = load(release)
    found = readouts(model)
    assert_close(found, expected, atol=2e-3, rtol=0)
    assert model.generate([PROMPT], seed=0, max_new_tokens=2 * BLOCK)[0].token_ids == expected.argmax(-1).tolist()
    model.save(tmp_path / "ours")
    again = lit_dlm.load(tmp_path / "ours", device="cpu")
    assert_close(readouts(again), found, atol=0, rtol=0)
    assert again.score([PROMPT], [[5, 6]], draws=4) == model.score([PROMPT], [[5, 6]], draws=4)
    assert V - 1 in again.codec.stop_token_ids


def test_sharded_bf16_files_are_widened_before_they_are_scaled(tmp_path):
    release = Release(tmp_path, DISTILLED | {"include_ar_head": None}, dtype=torch.bfloat16, shards=2)
    expected = release.generate(PROMPT, 2, torch.Generator().manual_seed(make_requests([PROMPT], 0)[0].seed))
    model = load(release)
    assert_close(readouts(model), expected, atol=2e-3, rtol=0)
    assert model.has_autoregressive_mode


# The schedule

T = torch.linspace(0, 1, 21, dtype=torch.float64)


def test_the_bernstein_schedule_is_scipys_bezier_curve_and_an_increment_of_0_can_grow(tmp_path):
    release = Release(tmp_path, {"schedule_parameterization": None})
    schedule = load(release, freeze_geometry=False).denoiser.geometry.schedule
    points = F.pad(release.weights["noise_schedule.increment_values"].cumsum(0), (1, 0))
    curve, levels = BPoly((ENDPOINTS[0] + 7.5 * points[:, None]).numpy(), [0, 1]), schedule(T)
    assert_close(levels.gamma, torch.tensor(curve(T)), atol=1e-5, rtol=0)
    assert_close(levels.slope, torch.tensor(curve.derivative()(T)), atol=1e-5, rtol=0)
    levels.slope.square().sum().backward()
    assert (schedule.increments == 0).any()
    assert schedule.increments.grad.abs().min() > 0
    with torch.no_grad():
        schedule.increments -= 1
        assert (schedule(T).shape.diff() > 0).all()


def test_the_older_schedule_is_told_by_its_weights_whatever_the_config_says(tmp_path):
    w1, b1, w2 = torch.randn(1024, 1), torch.randn(1024), torch.randn(1, 1024)
    older = {"noise_schedule.W1": w1, "noise_schedule.b1": b1, "noise_schedule.W2": w2}
    model = load(Release(tmp_path, {}, {**APART, **older, "noise_schedule.increment_values": None}))
    g = (((T[:, None] - 0.5) @ F.softplus(w1.double()).T + b1).tanh() @ F.softplus(w2.double()).T)[:, 0]
    assert_close(model.noise_levels(T), ENDPOINTS[0] + 7.5 * (g - g[0]) / (g[-1] - g[0]))


# RoPE

TEXT = random_tokens(40)
# The factor is a quarter. With a longer context, the text also reaches the positions whose queries are scaled.
SHORT = {"max_position_embeddings": 4, "rope_parameters": ROPE | {"original_max_position_embeddings": 16}}
LONGER = {"config_overrides": {"max_position_embeddings": 64}}


def causal_logits(backbone, decoder):
    with backbone.inference(decoder):
        return backbone.logits(backbone(torch.tensor(TEXT), Layout.causal(torch.arange(len(TEXT))))).float().cpu()


@pytest.mark.parametrize("decoder", ["Decoder", "CpuDecoder", "TorchDecoder"])
def test_each_decoder_has_the_releases_rope(tmp_path, monkeypatch, decoder):
    if decoder == "TorchDecoder":
        monkeypatch.setattr(cpu, "has_kernels", lambda: False)
    elif decoder == "CpuDecoder" and not cpu.has_kernels():
        pytest.skip("There is no C compiler.")
    release = Release(tmp_path, SHORT)
    backbone = load(release, **LONGER).backbone
    chosen = backbone.decoder("plain" if decoder == "Decoder" else "packed")
    assert type(chosen).__name__ == decoder
    assert_close(causal_logits(backbone, chosen), release.ar_logits(TEXT), atol=1e-4, rtol=0)


def triton_logits(folder):
    from lit_dlm.backbone.decoders.gpu_layers import TritonDecoder
    from tests.backbone.test_gpu_decoder import OPTIONS

    backbone = lit_dlm.load(folder, device=DEVICE, dtype=torch.float16, **LONGER).backbone
    assert gpu.is_supported(backbone.transformer)
    return causal_logits(backbone, TritonDecoder(backbone.transformer, options=OPTIONS)).tolist()


@pytest.mark.slow
def test_the_triton_decoder_has_the_releases_rope(tmp_path, with_triton):
    release = Release(tmp_path, SHORT, dtype=torch.float16)
    assert_close(torch.tensor(with_triton(triton_logits, release.folder)), release.ar_logits(TEXT), atol=0.03, rtol=0)


@pytest.mark.slow
def test_transformers_has_that_rope_in_a_saved_model_and_an_export(tmp_path):
    release = Release(tmp_path / "theirs")
    load(release).save(tmp_path / "saved")
    run(f"export {release.folder} {tmp_path / 'exported'}")
    for folder in (tmp_path / "saved", tmp_path / "exported"):
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TEXT])).logits[0]
        assert_close(logits, release.ar_logits(TEXT), atol=1e-4, rtol=0)
        config = json.loads((folder / "config.json").read_text())
        assert (config["model_type"], config["rope_scaling"]["factor"]) == ("ministral3", 0.25)
        assert "auto_map" not in config
    assert not (tmp_path / "saved/README.md").exists()


def test_rope_is_also_read_in_the_words_of_transformers_4(tmp_path):
    scaling = {key: value for key, value in ROPE.items() if key != "rope_theta"}
    Release(tmp_path, {"rope_parameters": None, "rope_scaling": scaling, "rope_theta": 50.0})
    rope = open_source(tmp_path).config({}).rope_parameters
    assert (rope["rope_theta"], rope["factor"], rope["original_max_position_embeddings"]) == (50, 0.25, 256)


# The autoregressive head, and distilled models


@pytest.mark.slow
def test_with_its_head_a_release_speculates_with_the_distilled_solver(tmp_path, caplog):
    release, text = Release(tmp_path, DISTILLED), list(PROMPT)
    for _ in range(6):
        text.append(int(release.ar_logits(text)[-1].argmax()))
    model, speculative = load(release), SpeculativeSampler(draft_steps=2)
    for sampler in (Sampler(), speculative):
        assert model.generate([PROMPT], sampler=sampler, max_new_tokens=6)[0].token_ids == text[len(PROMPT) :]
    assert type(model.stepper(speculative).sampler.solver).__name__ == "Renoise"
    assert model.generate([PROMPT], max_new_tokens=BLOCK)[0].stats.passes == {"prefill": 1, "decode": 2, "readout": 1}
    assert "distilled" not in caplog.text
    model.generate([PROMPT], max_new_tokens=1, steps=3, guidance=2)
    assert "distilled for steps 2, guidance 1," in caplog.text
    with pytest.raises(UserError, match="is distilled already"):
        PDDStudent(model)


def test_without_its_head_all_that_needs_one_is_refused_also_once_saved(tmp_path, capsys):
    release = Release(tmp_path / "theirs", *NO_HEAD)
    SigmaContinuous(release.folder).save(tmp_path / "ours")
    assert "without an autoregressive head" in (tmp_path / "ours/README.md").read_text()
    for folder in (release.folder, tmp_path / "ours"):
        model = lit_dlm.load(folder, device="cpu")
        for sampler in (Sampler(), SpeculativeSampler()):
            with pytest.raises(UserError, match=f"no autoregressive head .* a {type(sampler).__name__} needs"):
                model.generate([PROMPT], sampler=sampler)
        assert "no autoregressive head" in refused(f"export {folder} {tmp_path / 'out'}", capsys)
        with pytest.raises(UserError, match="cannot be a target: it has no autoregressive head"):
            lit_dlm.DLiteDrafter(str(folder))
    for settings in ({"has_autoregressive_mode": True}, {"sampler": Sampler()}):
        with pytest.raises(UserError, match="no autoregressive head"):
            load(release, **settings)
    assert SigmaContinuous(release.folder).backbone.token_embeddings.requires_grad
    assert SigmaContinuous(release.folder, lora=LoRA(2, adapters_only=True)).backbone.is_frozen


def test_without_a_head_the_loss_is_the_bound_alone_and_every_trained_weight_has_a_gradient():
    batch = whole_batch(documents(chat(random_tokens(5), random_tokens(7))))
    expected = sigma_model(time_conditioning=False)(batch)
    model = sigma_model(time_conditioning=False, has_autoregressive_mode=False)
    losses = model(batch)
    assert "ar" not in losses
    assert_close(losses["loss"], expected["loss"] - expected["ar"])
    losses["loss"].backward()
    assert [name for name, x in model.named_parameters() if x.requires_grad and x.grad is None] == []
    assert not model.backbone.transformer.lm_head.weight.requires_grad


@pytest.mark.slow
def test_a_student_keeps_what_its_teacher_lacks(tmp_path):
    config = NO_HEAD[0] | NO_TIME | {"replaid_disable_output_prior": True}
    release = Release(tmp_path / "theirs", config, NO_HEAD[1])
    student = PDDStudent(release.folder, steps=2, fine_steps=2, guidance=1, score_temperature=1).eval()
    losses = student(whole_batch(documents(chat(random_tokens(5), random_tokens(7)))))
    assert set(losses) == {"loss", "trajectory", "readout_kl"}
    student.save(tmp_path / "student")
    student = lit_dlm.load(tmp_path / "student", device="cpu")
    # Untrained, it is the teacher's DDIM.
    ddim = {"steps": 2, "guidance": 1, "score_temperature": 1, "self_conditioning": False}
    asked = {"seed": 0, "max_new_tokens": 8}
    assert (
        student.generate([PROMPT], **asked)[0].token_ids
        == load(release).generate([PROMPT], **asked, **ddim)[0].token_ids
    )
    for use in (student.as_export, lambda: student.generate([PROMPT], sampler=Sampler())):
        with pytest.raises(UserError, match="no autoregressive head"):
            use()


# The commands


@pytest.mark.slow
@pytest.mark.parametrize("has_head", [True, False])
def test_the_commands_decode_a_release_and_train_it_further(tmp_path, monkeypatch, capsys, has_head):
    monkeypatch.chdir(tmp_path)
    release = Release(tmp_path / "theirs", *((DISTILLED,) if has_head else NO_HEAD))
    write_rows(Path("rows.jsonl"), [{"question": f"{i} pens", "answer": f"is {i} pens"} for i in range(12)])
    write_rows(Path("asked.jsonl"), [{"question": "3 pens"}])
    short = "--model.sampler.max_new_tokens 4 --model.sampler.seed 0 --trainer.accelerator cpu"
    run(f"predict --ckpt_path theirs --data.predict asked.jsonl {short}")
    [expected] = load(release).generate("3 pens", max_new_tokens=4, seed=0)
    assert read_rows("predictions.jsonl")[0]["token_ids"] == expected.token_ids

    training = "--data.train rows.jsonl --data.max_length 64 --trainer.max_steps 2 --trainer.default_root_dir run"
    run(f"fit --ckpt_path theirs --model.freeze_geometry false {training} {short}")
    assert ("undoes that" in capsys.readouterr().err) == has_head
    logged, trained, start = curves("run"), weights("run"), load(release).denoiser.state_dict(prefix="denoiser.")
    assert math.isfinite(logged["val/bound"][2])
    assert ("val/ar_perplexity" in logged) == ("lm_head.weight" in trained) == has_head
    assert [name for name in start if start[name].equal(trained[name])] == []
    model, checkpoint = (lit_dlm.load(name, device="cpu") for name in ("run", "run/checkpoints/last.ckpt"))
    assert model.has_autoregressive_mode == checkpoint.has_autoregressive_mode == has_head
    assert_close(readouts(checkpoint), readouts(model))


# Bad files

FAULTS = [
    ({"replaid_clean_ar_embedding": False}, {}, "replaid_clean_ar_embedding false"),
    ({"replaid_novelty": 1}, {}, "replaid_novelty in its config.json, which lit-dlm does not know"),
    ({"replaid_selfcond": "no"}, {}, "replaid_selfcond 'no'"),
    ({"native_family": "pdd", "native_nfe": 4}, {}, "native_family 'pdd'"),
    ({"native_nfe": 2}, {}, "native_family None"),
    ({"schedule_parameterization": "other_bernstein"}, {}, "knows only projected_bernstein"),
    ({"native_family": "phased_dmd"}, {}, "positive integer as native_nfe"),
    ({"max_position_embeddings": None}, {}, "positive integer as max_position_embeddings"),
    ({"rope_parameters": {"rope_type": "linear"}}, {}, "rope_type 'linear'"),
    ({"embed_dim": 8}, {}, r"matrix of shape \[400, 16\], where its config.json needs \[400, 8\]"),
    ({"include_ar_head": False}, {}, "has ar_head.weight, against its include_ar_head"),
    ({}, {"ar_head.weight": None}, "lacks ar_head.weight"),
    ({}, {"encoder.norm.weight": None}, "1 missing weights, such as model.norm"),
    ({}, {"gamma_bounds.endpoint_values": None}, "lacks the weight gamma_bounds.endpoint_values"),
    ({}, {**APART, "gamma_bounds.gamma_1": None}, "lacks the weight gamma_bounds.gamma_1"),
    ({}, {"gamma_bounds.gamma_0": torch.tensor(1.0)}, "unexpected weights, such as gamma_bounds.gamma_0"),
    ({}, {"gamma_bounds.endpoint_values": torch.tensor([5.0, -5])}, "must be finite and rise"),
    ({}, {"noise_schedule.increment_values": None}, "lacks the weight noise_schedule.increment_values"),
    ({}, {"noise_schedule.increment_values": torch.tensor([2.0, -1])}, "does not rise"),
    ({}, {"replaid_input_linear.bias": torch.ones(H)}, "unexpected weights, such as replaid_input_linear.bias"),
]


@pytest.mark.parametrize(("config", "changes", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_file_that_cannot_be_honoured_is_refused_by_name(tmp_path, config, changes, message):
    with pytest.raises(UserError, match=message):
        load(Release(tmp_path, config, changes))
