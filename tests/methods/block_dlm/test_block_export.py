"""Exports, opened by transformers through their modelling file, against our own decoding."""

import json
import os
import re
import runpy
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    Qwen3ForCausalLM,
    dynamic_module_utils,
    pipeline,
)

import lit_dlm
from lit_dlm import Autoregressive, BlockDLM, LoRA, UserError
from lit_dlm.backbone.families import TESTED_FAMILIES
from lit_dlm.methods.block_dlm import Bidirectional, CleanPrefix, FixedCountSampler, NoisyPrefix, ThresholdSampler
from tests.cli.shell import refused, run
from tests.tiny import block_causal, masked_logits, random_tokens, stock, tiny

PROMPTS = [random_tokens(length) for length in (3, 8, 13, 1, 8)]  # one is there twice
SAMPLER = ThresholdSampler(threshold=0.12, max_new_tokens=11)
QUESTION = "Ann has 3 pens , buys 2 ."


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path.parent / "remote_code"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    forget_remote_code()
    yield
    forget_remote_code()


def forget_remote_code():
    """Its packages remember the cache that they were found in, and other tests have another."""
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def exported(model, options=""):
    model.save("saved")
    run(f"export saved out {options}")
    return Path("out")


def opened(folder, **settings):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **settings)


def padded(prompts, side="left"):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(one) for one in prompts], True, -1, side)
    return {"input_ids": ids.clamp(min=7 * (ids < 0)), "attention_mask": (ids >= 0).long()}


def theirs(remote, prompts=PROMPTS, side="left", **settings):
    inputs = padded(prompts, side)
    prompt, answers = remote.generate(**inputs, **settings).tensor_split([inputs["input_ids"].shape[1]], 1)
    assert prompt.equal(inputs["input_ids"])
    return answers.tolist()


def ours(model, prompts=PROMPTS, pad=None, **settings):
    answers = [reply.token_ids for reply in model.generate(prompts, **settings)]
    return [answer + [pad] * (max(map(len, answers)) - len(answer)) for answer in answers]


def test_a_saved_model_warns_that_it_is_not_causal_until_a_causal_one_replaces_it():
    for _ in range(2):
        tiny(BlockDLM).save("saved")
        assert "not a causal one" in Path("saved/README.md").read_text()
    tiny(Autoregressive).save("saved")
    assert not Path("saved/README.md").exists()


def test_a_block_model_is_written_in_the_sdar_layout(capsys):
    config = {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    model = tiny(BlockDLM, config=config, block_size=8, attention=NoisyPrefix(), sampler=ThresholdSampler(block_size=3))
    out = exported(model)
    assert f"mask id is {model.mask_token_id}. SGLang and LMDeploy assume 151669" in capsys.readouterr().err
    assert_close(load_file(out / "model.safetensors"), dict(stock(model).state_dict()))
    served = runpy.run_path(str(out / "configuration_sdar.py"))["SDARConfig"].from_pretrained(out)
    assert (served.architectures, served.model_type) == (["SDARForCausalLM"], "sdar")
    assert (served.tie_word_embeddings, served.rope_theta, served.block_size) == (False, 50.0, 3)
    context = random_tokens(8)
    plain = Qwen3ForCausalLM.from_pretrained(out, config=served, attn_implementation="eager")
    logits = masked_logits(plain, [*context, served.mask_token_id], block_causal(9, 3))[-1]
    model.block_size = 3
    assert_close(logits.log_softmax(-1)[17], model.score([context], [[17]])[0], atol=1e-4, rtol=0)


def test_an_sdar_export_loads_again_with_our_description_and_without():
    model = tiny(BlockDLM, block_size=3, chat_template_kwargs={"enable_thinking": False})
    out, [answer] = exported(model), model.generate(QUESTION, max_new_tokens=7)
    for chat_settings in ({"enable_thinking": False}, None):
        again = lit_dlm.load(out, device="cpu")
        assert (type(again), again.block_size, again.mask_token_id) == (BlockDLM, 3, model.mask_token_id)
        assert again.chat_template_kwargs == chat_settings
        assert again.generate(QUESTION, max_new_tokens=7)[0].token_ids == answer.token_ids
        (out / "lit_dlm.json").unlink(missing_ok=True)


YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 50.0, "original_max_position_embeddings": 4}
SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "sliding_window": 2},  # which its layers ignore
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}, "max_position_embeddings": 16},
    "mistral": {"sliding_window": 5},
    "qwen2": SLIDING | {"head_dim": 12},
    "qwen3": SLIDING,
}
SAMPLING = {"temperature": 1.3, "top_k": 50, "top_p": 0.9, "seed": 5}
MODELS = {
    **{family: {"family": family, "config": FAMILIES[family]} for family in TESTED_FAMILIES},
    "shift, sampling": {"family": "llama", "token_shift": True, "sampler": replace(SAMPLER, **SAMPLING)},
    "noisy prefix, other size": {
        "family": "llama",
        "attention": NoisyPrefix(),
        "sampler": FixedCountSampler(max_new_tokens=11, tokens_per_step=2, block_size=5),
    },
    "from the prompt's end": {"sampler": replace(SAMPLER, blocks_from_prompt_end=True)},
    "shift, from the prompt's end": {"token_shift": True, "sampler": replace(SAMPLER, blocks_from_prompt_end=True)},
    "whole prompt": {"sampler": replace(SAMPLER, whole_prompt=True)},
    "shift, whole prompt": {"token_shift": True, "sampler": replace(SAMPLER, whole_prompt=True)},
    "shift, blocks of one": {"token_shift": True, "block_size": 1},
    "bidirectional": {"attention": Bidirectional(canvas=16)},
    "bidirectional, shift, sampling": {
        "attention": Bidirectional(canvas=6),
        "token_shift": True,
        "sampler": replace(SAMPLER, **SAMPLING),
    },
    "lora": {"family": "llama", "lora": LoRA(rank=2, alpha=6)},
}


def model_of(**settings):
    model = tiny(BlockDLM, **{"block_size": 4, "sampler": SAMPLER, **settings})
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.3)
    return model


@pytest.mark.slow_if(lambda case: case not in ("qwen3", "shift, sampling"))
@pytest.mark.parametrize("case", MODELS)
def test_transformers_and_load_give_the_tokens_of_the_model_that_was_exported(case):
    model = model_of(**MODELS[case])
    out = exported(model)
    assert json.loads((out / "config.json").read_text())["model_type"] == (
        "sdar" if case in ("qwen3", "whole prompt") else "block_diffusion"
    )
    remote = opened(out)
    pad = remote.generation_config.pad_token_id
    expected = ours(model, pad=pad)
    assert theirs(remote) == theirs(remote, side="right") == expected
    again = lit_dlm.load(out, device="cpu")
    assert (ours(again, pad=pad), again.attention, again.sampler) == (expected, model.attention, model.sampler)
    remote.save_pretrained("resaved")  # which has no lit_dlm.json
    model.tokenizer.save_pretrained("resaved")
    assert ours(lit_dlm.load("resaved", device="cpu"), pad=pad) == theirs(opened("resaved")) == expected


@pytest.mark.slow
def test_generate_takes_settings_and_refuses_those_that_it_would_ignore():
    model = model_of(family="llama")
    out = exported(model)
    remote = opened(out, attn_implementation="eager")
    pad, greedy = remote.generation_config.pad_token_id, ours(model)
    for settings in ({"threshold": 0.0}, {"block_size": 3}, {"max_new_tokens": 2}, SAMPLING):
        assert theirs(remote, **settings) == ours(model, pad=pad, **settings) != greedy
    assert theirs(remote, tokens_per_step=3) == ours(model, sampler=FixedCountSampler(11, tokens_per_step=3))
    torch.manual_seed(3)
    sampled = ours(model, pad=pad, temperature=1.0)
    torch.manual_seed(3)
    assert theirs(remote, do_sample=True) == sampled
    assert sampled[1] != sampled[4]

    stop = model.tokenizer.decode(greedy[0][5:7])
    assert (
        theirs(remote, stop_strings=stop, tokenizer=model.tokenizer)
        == ours(model, pad=pad, stop_strings=stop)
        != greedy
    )
    for settings, cause in [
        ({"repetition_penalty": 1.2}, "no setting 'repetition_penalty'"),
        ({"generation_config": GenerationConfig(num_beams=2)}, "no setting 'num_beams'"),
        ({"generation_config": GenerationConfig(max_length=30)}, "no setting 'max_length'"),
        ({"threshold": 0.5, "tokens_per_step": 2}, "either a threshold"),
        ({"max_new_tokens": 0}, "above 0"),
        ({"stop_strings": "x"}, "need a tokenizer"),
        ({"prompts": [[1] * 8192]}, "fewer than 8192"),
    ]:
        with pytest.raises(ValueError, match=cause):
            theirs(remote, **settings)

    tokenizer = AutoTokenizer.from_pretrained(out, trust_remote_code=True)
    [piped] = pipeline("text-generation", remote, tokenizer=tokenizer, device="cpu")(
        [{"role": "user", "content": QUESTION}], return_tensors=True
    )
    assert piped["generated_token_ids"][-11:] == model.generate(QUESTION)[0].token_ids


def test_a_row_ends_at_its_stop_token_and_forward_is_causal_only_between_blocks():
    stop = ours(model_of(family="llama"))[0][2]
    model = model_of(family="llama", config={"eos_token_id": stop})
    out = exported(model)
    remote = opened(out)
    answers = theirs(remote, pad_token_id=-9, token_type_ids=torch.zeros(5, 13))
    assert answers == ours(model, pad=-9)
    assert theirs(remote, generation_config=GenerationConfig(pad_token_id=0), pad_token_id=-9) == answers
    assert theirs(remote, eos_token_id=torch.tensor([stop, stop]), pad_token_id=-9, use_cache=True) == answers
    assert (answers[0][-1], answers[2][-1] >= 0) == (-9, True)
    expected = masked_logits(stock(model), PROMPTS[1], block_causal(8, 4))
    assert_close(remote(**padded(PROMPTS)).logits[1, -8:], expected, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained(out, trust_remote_code=False)


WITHOUT_LIT_DLM = """
import sys
sys.modules["lit_dlm"] = sys.modules["lit_dlm_kernels"] = None  # importing either now fails
{card}
print(output[0, inputs["input_ids"].shape[1] :].tolist())
"""


@pytest.mark.slow
def test_the_cards_code_gives_our_tokens_where_lit_dlm_cannot_be_imported(tmp_path):
    model = model_of(family="llama", config={"tie_word_embeddings": True})
    card = (exported(model) / "README.md").read_text()
    code = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace("path/to/this/folder", "out")
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", WITHOUT_LIT_DLM.format(card=code)]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert json.loads(printed.splitlines()[-1]) == model.generate("Hello")[0].token_ids


def test_layout_chooses_transformers_for_a_model_that_would_be_sdar():
    out = exported(model_of(), "--layout transformers")
    assert [file.name for file in out.glob("*.py")] == ["modeling_block_diffusion.py"]


INEXPRESSIBLE = {
    "this is a llama (convert a Qwen3": {"family": "llama"},
    "token_shift (train without": {"token_shift": True},
    "Bidirectional (train with CleanPrefix": {"attention": Bidirectional()},
    "blocks_from_prompt_end": {"sampler": ThresholdSampler(blocks_from_prompt_end=True)},
}


@pytest.mark.parametrize("cause", INEXPRESSIBLE)
def test_what_the_sdar_layout_cannot_express_is_refused(capsys, cause):
    tiny(BlockDLM, **INEXPRESSIBLE[cause]).save("saved")
    message = refused("export saved out --layout sdar", capsys)
    assert cause in message
    assert message.endswith("--layout transformers.")
    assert not Path("out").exists()


@dataclass(frozen=True)
class OtherCut(CleanPrefix):
    pass


@dataclass(frozen=True)
class OtherStepper(CleanPrefix):
    def stepper(self, *arguments):
        return super().stepper(*arguments)


def test_an_export_is_decided_without_weights_and_refused_only_for_what_the_modelling_file_lacks():
    model = model_of(attention=OtherCut()).to("meta")
    assert model.as_export().init_args["attention"] == CleanPrefix()
    model.attention = OtherStepper()
    with pytest.raises(UserError, match=r"OtherStepper, has a stepper of its own \(train with CleanPrefix"):
        model.as_export()
    model.attention, model.backbone.transformer.config.model_type = CleanPrefix(), "olmo2"
    with pytest.raises(UserError, match=r"is a olmo2 \(convert one of llama"):
        model.as_export()


@dataclass(frozen=True)
class Greedier(ThresholdSampler):
    def accept(self, confidence):
        return confidence >= 0


@pytest.mark.slow
def test_a_sampler_of_ones_own_is_not_silently_replaced(capsys):
    model = model_of(sampler=Greedier(max_new_tokens=5))
    remote = opened(exported(model, "--trust_classes true"))
    assert "Only lit-dlm has this model's sampler, Greedier" in capsys.readouterr().err
    with pytest.raises(ValueError, match="either a threshold"):
        theirs(remote)
    assert theirs(remote, threshold=0) == ours(model)
