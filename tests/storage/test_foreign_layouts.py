"""Tiny files in the shapes of others' releases. They are built here from stock Qwen, and not by `export`."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import lit_dlm
from lit_dlm import BlockDLM, UserError
from lit_dlm.data.word_problems import build_tokenizer
from lit_dlm.storage.sources import open_source
from tests.cli.shell import run
from tests.tiny import SIZES, block_causal, masked_logits, random_tokens, read_rows, write_rows

THETA = 50.0  # far from the default, so that losing it shows
REMOTE_CODE = {"AutoConfig": "theirs.Config", "AutoModel": "theirs.Model", "AutoModelForCausalLM": "theirs.Model"}
EFFICIENT = {"architectures": ["EfficientDLM"], "model_type": "qwen3"}
SDAR = {"architectures": ["SDARForCausalLM"], "model_type": "sdar"}
FAST = {"architectures": ["Fast_dLLM_QwenForCausalLM"], "model_type": "Fast_dLLM_Qwen"}
STATED = {"mask_token_id": 399, "block_size": 3}


def as_encoder(name):
    return name.replace("model.", "encoder.").replace("lm_head.", "diffusion_head.")


LAYOUTS = {
    "efficient-dlm, encoder": ({**EFFICIENT, "model_type": "efficient_dlm"}, as_encoder),
    "efficient-dlm, model": (EFFICIENT, str),
    "sdar": (SDAR, str),
}
every_layout = pytest.mark.parametrize(("config", "rename"), LAYOUTS.values(), ids=LAYOUTS)


def release(folder, config, rename=str, *, change=None, shards=1, **sizes):
    """Returns the stock model. The config claims a tied head, in transformers 4's words, and names remote code."""
    sizes = {**SIZES, "vocab_size": 400, **sizes}
    rope = {"rope_type": "default", "rope_theta": THETA}
    family = "qwen2" if config["architectures"] == FAST["architectures"] else "qwen3"
    stock = AutoConfig.for_model(family, **sizes, rope_parameters=rope)
    plain = AutoModelForCausalLM.from_config(stock, attn_implementation="eager").eval()
    for name, weight in plain.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.3)
    weights = {rename(name): weight.clone() for name, weight in plain.state_dict().items()}
    if change:
        change(weights)
    build_tokenizer().save_pretrained(folder)
    files = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(weights)}
    if shards == 1:
        files = dict.fromkeys(weights, "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
    older = {"rope_theta": THETA, "rope_scaling": None, "torch_dtype": "bfloat16", "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps({**sizes, **older, "auto_map": REMOTE_CODE, **config}))
    (folder / "theirs.py").write_text("raise SystemExit('remote code ran')")
    return plain


@every_layout
@pytest.mark.parametrize("shards", [1, 2])
def test_a_release_scores_as_stock_qwen3_does_under_a_block_mask(tmp_path, config, rename, shards):
    plain = release(tmp_path, config | STATED, rename, shards=shards)
    model, context = lit_dlm.load(tmp_path, device="cpu"), random_tokens(8)
    assert type(model) is BlockDLM
    # The last position of the third block is the only one to mask, so the bound is exact.
    expected = masked_logits(plain, [*context, 399], block_causal(9, 3))[-1].log_softmax(-1)[17]
    assert_close(model.score([context], [[17]])[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("config", "mask", "size"), [(EFFICIENT, 151662, 32), (SDAR, 151669, 4), (FAST, 151665, 32)])
def test_a_silent_config_gets_its_layouts_mask_and_block_size_with_a_warning(tmp_path, caplog, config, mask, size):
    release(tmp_path, config, vocab_size=151_700, hidden_size=4, num_hidden_layers=1)
    with caplog.at_level(logging.WARNING):
        model = lit_dlm.load(tmp_path, device="cpu")
    assert (model.mask_token_id, model.block_size) == (mask, size)
    assert "does not state its block size" in caplog.text


def test_another_variant_and_a_dropped_shift_are_warned_of(tmp_path, caplog):
    release(tmp_path / "dream", EFFICIENT | STATED | {"dlm_type": "dream"})
    release(tmp_path / "fast", FAST | STATED)
    assert "read a prompt in blocks" in lit_dlm.load(tmp_path / "dream").as_export().warnings[-1]
    BlockDLM(str(tmp_path / "fast"))
    assert "dlm_type 'dream'" in caplog.text
    assert "was trained with token_shift" in caplog.text


def test_fast_dllm_predicts_a_mask_from_the_position_before_it(tmp_path):
    plain = release(tmp_path, FAST | {"mask_token_id": 399, "bd_size": 3})
    model, context = lit_dlm.load(tmp_path, device="cpu"), random_tokens(8)
    expected = masked_logits(plain, [*context, 399], block_causal(9, 3))[-2].log_softmax(-1)
    assert_close(model.score([context], [[17]])[0], expected[17], atol=1e-4, rtol=0)
    assert model.generate([context], max_new_tokens=1)[0].token_ids == [expected[:399].argmax()]


def test_efficient_dlm_reads_its_prompt_whole_and_a_model_stored_without_that_setting_in_blocks(tmp_path):
    plain, prompt = release(tmp_path / "theirs", EFFICIENT | STATED), random_tokens(8)
    model = lit_dlm.load(tmp_path / "theirs", device="cpu")
    visible = torch.ones(11, 11, dtype=torch.bool)
    visible[:8, 8:] = False
    expected = masked_logits(plain, [*prompt, 399, 399, 399], visible)[8:, :399].argmax(-1).tolist()
    in_blocks = masked_logits(plain, [*prompt, 399], block_causal(9, 3))[8:, :399].argmax(-1).tolist()
    assert in_blocks != expected[:1]
    model.save(tmp_path / "ours")
    for again in (model, lit_dlm.load(tmp_path / "ours", device="cpu")):
        assert again.generate([prompt], max_new_tokens=3, threshold=0)[0].token_ids == expected
    BlockDLM(str(tmp_path / "theirs"), **STATED).save(tmp_path / "older")
    assert "whole_prompt" not in (tmp_path / "older/lit_dlm.json").read_text()
    assert lit_dlm.load(tmp_path / "older", device="cpu").generate([prompt], max_new_tokens=1)[0].token_ids == in_blocks


def test_a_head_in_the_file_stays_its_own_even_if_it_equals_the_embeddings(tmp_path):
    def copy_embeddings(weights):
        weights["diffusion_head.weight"] = weights["encoder.embed_tokens.weight"].clone()

    release(tmp_path, EFFICIENT | STATED, as_encoder, change=copy_embeddings)
    transformer = lit_dlm.load(tmp_path, device="cpu").backbone.transformer
    assert transformer.lm_head.weight.data_ptr() != transformer.model.embed_tokens.weight.data_ptr()


def test_without_a_head_in_the_file_the_config_decides(tmp_path):
    for tied in (True, False):
        config = SDAR | STATED | {"tie_word_embeddings": tied}
        release(tmp_path / str(tied), config, change=lambda weights: weights.pop("lm_head.weight"))
    transformer = lit_dlm.load(tmp_path / "True", device="cpu").backbone.transformer
    assert transformer.lm_head.weight is transformer.model.embed_tokens.weight
    with pytest.raises(UserError, match="1 missing weights, such as lm_head"):
        lit_dlm.load(tmp_path / "False")


@every_layout
def test_a_warm_start_keeps_the_mask_and_is_saved_as_plain_qwen3(tmp_path, config, rename):
    plain = release(tmp_path / "theirs", config | STATED, rename)
    BlockDLM(str(tmp_path / "theirs")).save(tmp_path / "ours")
    assert lit_dlm.load(tmp_path / "ours").mask_token_id == 399
    assert_close(load_file(tmp_path / "ours/model.safetensors"), dict(plain.state_dict()))
    assert "auto_map" not in (tmp_path / "ours/config.json").read_text()
    ids = torch.tensor([random_tokens(6)])
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "ours")(ids).logits, plain(ids).logits)
    assert open_source(tmp_path / "theirs").config({}).hidden_size == 32


def test_ckpt_path_decodes_a_release_by_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    release(tmp_path / "theirs", SDAR | STATED)
    write_rows(tmp_path / "prompts.jsonl", [{"question": "Ann has 3 pens"}])
    sampler = "--model.sampler.max_new_tokens 7 --model.sampler.threshold 0"
    run(f"predict --ckpt_path theirs --data.predict prompts.jsonl {sampler} --trainer.accelerator cpu")
    [expected] = BlockDLM("theirs", **STATED).generate("Ann has 3 pens", max_new_tokens=7, threshold=0)
    assert read_rows("predictions.jsonl")[0]["token_ids"] == list(expected.token_ids)


FAULTS = {
    "under two names": ({}, lambda weights: weights.update({"lm_head.weight": torch.ones(400, 32)})),
    "1 unexpected weights": ({}, lambda weights: weights.update({"encoder.time.weight": torch.ones(1)})),
    "block_size '32'": ({"block_size": "32"}, None),
    "mask_token_id has a token id outside": ({"mask_token_id": 400}, None),
    "token_shift 'no' under block_diffusion": ({"block_diffusion": {"token_shift": "no"}}, None),
    "margin 1 under block_diffusion": ({"block_diffusion": {"sampler": {"margin": 1}}}, None),
    "block_diffusion.family None": ({"architectures": ["BlockDiffusionLM"]}, None),
    "quantised": ({"quantization_config": {"bits": 4}}, None),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_release_that_is_not_as_expected_is_refused(tmp_path, cause):
    config, change = FAULTS[cause]
    release(tmp_path, EFFICIENT | STATED | config, as_encoder, change=change)
    with pytest.raises(UserError, match=cause):
        lit_dlm.load(tmp_path)


@pytest.mark.slow_if(lambda config: config is not EFFICIENT)
@pytest.mark.parametrize("config", [EFFICIENT, SDAR, FAST], ids=["efficient-dlm", "sdar", "fast-dllm"])
def test_a_bf16_release_trains_from_the_command_line(tmp_path, monkeypatch, capsys, config):
    def to_bf16(weights):
        weights.update({name: weight.bfloat16() for name, weight in weights.items()})

    monkeypatch.chdir(tmp_path)
    plain = release(tmp_path / "theirs", config | STATED, as_encoder if config is EFFICIENT else str, change=to_bf16)
    write_rows(tmp_path / "rows.jsonl", [{"text": f"row {index}"} for index in range(20)])
    trainer = "--trainer.max_steps 1 --trainer.accelerator cpu --trainer.default_root_dir run"
    run(f"fit --ckpt_path theirs --data.train rows.jsonl --data.max_length 16 {trainer}")
    model = lit_dlm.load("run", device="cpu")
    assert (model.mask_token_id, model.block_size, model.token_shift) == (399, 3, config is FAST)
    assert ("Training reads prompts in blocks" in capsys.readouterr().err) == (config is EFFICIENT)
    assert_close(load_file("run/model/model.safetensors"), dict(plain.state_dict()), atol=1e-2, rtol=0)
