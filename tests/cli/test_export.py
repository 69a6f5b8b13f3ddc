import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import lit_dlm
from lit_dlm import Autoregressive, BlockDLM, LoRA, Sampler
from lit_dlm.backbone.layout import Layout
from lit_dlm.cli.commands import export
from lit_dlm.config.parsed import Parsed
from lit_dlm.methods.base import Method
from lit_dlm.methods.block_dlm import ThresholdSampler
from tests.cli.shell import curve, refused, run
from tests.methods.every_method import METHODS
from tests.tiny import stock, tiny

QUESTION = "Ann has 3 pens , buys 2 ."


def exported(model, options=""):
    model.save("saved")
    run(f"export saved out {options}")
    return Path("out")


def with_adapters(folder, **settings):
    model = tiny(Autoregressive, "llama", {"tie_word_embeddings": True}, lora=LoRA(rank=2, alpha=6), **settings)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.3)
    return model


@pytest.mark.parametrize("build", [with_adapters, METHODS["sigma"], METHODS["pdd"]], ids=["lora", "sigma", "pdd"])
def test_stock_transformers_gives_the_logits_and_the_answer_of_the_autoregressive_mode(tmp_path, capsys, build):
    model = build(tmp_path).eval()
    out = exported(model)
    assert capsys.readouterr().err.splitlines()[-1].endswith("generate out")
    plain, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = prompt["input_ids"]
    ours = model.backbone.logits(model.backbone(ids[0], Layout.causal(torch.arange(ids.numel()))))
    assert_close(plain(ids).logits[0], ours, atol=1e-4, rtol=0)
    [answer] = model.generate(QUESTION, sampler=Sampler(max_new_tokens=8))
    assert plain.generate(**prompt, max_new_tokens=8)[0, ids.numel() :].tolist() == list(answer.token_ids)
    again = lit_dlm.load(out, device="cpu")
    assert type(again) is Autoregressive
    assert again.generate(QUESTION, max_new_tokens=8)[0].token_ids == answer.token_ids


def test_transformers_decodes_by_the_samplers_settings_and_not_by_the_backbones():
    model = tiny(Autoregressive, sampler=Sampler(max_new_tokens=5, temperature=2, top_p=0.5))
    model.backbone.transformer.generation_config.update(repetition_penalty=1.5, eos_token_id=7)
    settings = json.loads((exported(model) / "generation_config.json").read_text())
    expected = {"max_new_tokens": 5, "do_sample": True, "temperature": 2.0, "top_k": 0, "top_p": 0.5}
    assert {key: settings[key] for key in expected} == expected
    assert settings["eos_token_id"][:2] == [7, model.tokenizer.eos_token_id]
    assert "repetition_penalty" not in settings


def test_a_drafter_that_no_layout_holds_is_refused_and_leaves_no_folder(tmp_path, capsys):
    METHODS["dlite"](tmp_path).save("saved")
    assert "normalise_inputs must be false" in refused("export saved out", capsys)
    assert not Path("out").exists()


def test_a_method_without_the_hook_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(Autoregressive, "as_export", Method.as_export)
    assert "does not define `as_export`" in refused("export builtin:qwen3 out", capsys)


def test_dtype_rounds_the_weights_and_an_overflow_is_refused(capsys):
    model = tiny(Autoregressive)
    model.backbone.transformer.model.norm.weight.data[0] = 1e6
    out = exported(model, "--dtype bfloat16")
    assert_close(load_file(out / "model.safetensors"), dict(stock(model).bfloat16().state_dict()), atol=0, rtol=0)
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
    assert "model.norm.weight is not finite in float16" in refused("export saved half --dtype float16", capsys)


@dataclass(frozen=True)
class Outsider(ThresholdSampler):
    pass


def test_a_class_from_outside_needs_trust(capsys):
    tiny(BlockDLM, sampler=Outsider()).save("saved")
    assert "--trust_classes" in refused("export saved out", capsys)
    run("export saved out --trust_classes true")
    assert Path("out/model.safetensors").is_file()


def test_only_a_new_or_empty_folder_is_written(capsys, monkeypatch):
    Path("out").mkdir()
    (exported(tiny(Autoregressive)) / "README.md").write_text("edited")
    for taken in ("out", "saved", "train.jsonl"):
        assert "will not be replaced" in refused(f"export saved {taken}", capsys)
    assert Path("out/README.md").read_text() == "edited"
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    assert "that you are not in" in refused("export ../saved .", capsys)


def test_a_failed_write_leaves_nothing_and_a_folder_that_appears_meanwhile_stays(capsys, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "")

    def rival(*_, **__):
        Path("out").mkdir()
        Path("out/notes").write_text("mine")

    monkeypatch.setattr(export, "write_description", full_disk)
    assert "No space left" in refused("export builtin:qwen3 out", capsys)
    assert not [path for path in Path().glob("*out*") if path.is_dir()]
    monkeypatch.setattr(export, "write_description", rival)
    assert "will not be replaced" in refused("export builtin:qwen3 out", capsys)
    assert [path.name for path in Path("out").iterdir()] == ["notes"]


def test_the_card_has_the_settings_and_only_the_figures_of_these_weights(capsys):
    validation = "--data.val prompts.jsonl --trainer.val_check_interval 2"
    run(f"fit --config lab/ar.yaml {validation} --trainer.default_root_dir run")
    shutil.copy("prompts.jsonl", "<img src=x>.jsonl")
    run("test --ckpt_path run --data.test '<img src=x>.jsonl' --model.sampler.max_new_tokens 3")
    [file] = Path("run/tests").glob("*/results.json")
    results = json.loads(file.read_text())
    run("export run out")
    card = re.sub(r" +\|", " |", Path("out/README.md").read_text())
    settings, validation, test = card.split("\n### ")
    assert all(text in settings for text in ("step 4", "learning_rate: 0.003", "train: train.jsonl", "builtin:qwen3"))
    assert validation.startswith("Last validation, at step 4")
    assert f"| loss | {curve('run', 'val/loss')[4]:.4g} |" in validation
    assert test.startswith(r"Test on \<img src=x\>.jsonl")
    assert f"| perplexity | {results['figures']['perplexity']:.4g} |" in test
    assert "Examples: 5." in test
    assert "max_new_tokens: 3" in test

    file.write_text(json.dumps({**results, "weights": "0" * 16}))
    run("export run/checkpoints/last.ckpt later")
    assert "is of other weights" in capsys.readouterr().err
    assert [part[:26] for part in Path("later/README.md").read_text().split("\n### ")[1:]] == [validation[:26]]

    tiny(Autoregressive).save("run/stranger")
    run("export run/stranger bare")
    assert Path("bare/README.md").read_text().endswith("## Results\n\nNone were recorded with this model.\n")


def test_a_settings_text_stays_text_on_the_card():
    model = tiny(Autoregressive, chat_template_kwargs={"note": "```\n\n# <script>\x1b[2J"})
    card = (exported(model) / "README.md").read_text()
    lines = [line for line in card.splitlines() if "<script>" in line]
    assert len(lines) == 2
    assert all(line.startswith("    ") for line in lines)
    assert "\x1b" not in card


def test_what_only_lies_in_a_runs_folder_is_not_taken_for_the_run(trained):
    run("test --config lab/dlm.yaml")  # the unconverted weights, decoded as a BlockDLM
    assert list(Path("runs/lab-ar/tests").iterdir())
    run("export runs/lab-ar out")
    assert "Test on" not in Path("out/README.md").read_text()
    run("export runs/lab-sigma runs/lab-sigma/out")
    assert Parsed(["fit", "--ckpt_path", "runs/lab-sigma/out"]).settings.model.class_path == "lit_dlm.Autoregressive"


def test_an_export_has_the_keys_that_transformers_4_reads():
    rope = {"rope_type": "linear", "factor": 2.0}
    out = exported(tiny(Autoregressive, config={"rope_parameters": rope | {"rope_theta": 1e6}}))
    config = json.loads((out / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]) == (1e6, rope)
    assert json.loads((out / "tokenizer_config.json").read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"
