import json
from unittest import mock

import pytest
import torch
import transformers

import lit_dlm
from lit_dlm.data.word_problems import build_tokenizer
from tests.tiny import SIZES, random_tokens


def saved(folder, family, **settings):
    config = transformers.AutoConfig.for_model(family, **{**SIZES, "vocab_size": 330, "pad_token_id": None, **settings})
    plain = transformers.AutoModelForCausalLM.from_config(config).eval()
    plain.save_pretrained(folder)
    build_tokenizer().save_pretrained(folder)
    return plain


def greedy(plain, prompt):
    return plain.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", ["olmo2", "gemma"])
def test_an_untested_family_decodes_as_transformers_does(tmp_path, family):
    plain, prompt = saved(tmp_path, family), random_tokens(7)
    assert lit_dlm.load(tmp_path).generate([prompt], max_new_tokens=6)[0].token_ids == greedy(plain, prompt)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("gemma2", {}, "caps its logits"),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}, "attention sinks"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("mamba", {}, "recurrent|mamba layers|linear_attention"),
        ("granite", {"logits_scaling": 4.0}, "logits under span attention differ"),
    ],
)
def test_a_family_that_cannot_be_served_is_refused_by_name(tmp_path, family, settings, cause):
    saved(tmp_path, family, **settings)
    with pytest.raises(lit_dlm.UserError, match=f"{family} model: .*({cause})"):
        lit_dlm.load(tmp_path)


def test_ministral_3_loads_from_its_vision_model_and_saves_as_text(tmp_path):
    config = transformers.Mistral3Config(
        text_config={"model_type": "ministral3", **SIZES, "vocab_size": 330},
        vision_config={"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
        image_token_index=329,
    )
    plain, prompt = transformers.Mistral3ForConditionalGeneration(config).eval(), random_tokens(7)
    plain.save_pretrained(tmp_path / "vision")
    build_tokenizer().save_pretrained(tmp_path / "vision")
    lit_dlm.load(tmp_path / "vision").save(tmp_path / "text")
    assert lit_dlm.load(tmp_path / "text").generate([prompt], max_new_tokens=6)[0].token_ids == greedy(plain, prompt)


def test_gemma_3_loads_from_its_vision_model(tmp_path):
    config = transformers.Gemma3Config(
        text_config={**SIZES, "vocab_size": 330, "sliding_window": 4},
        vision_config={"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
    )
    plain, prompt = transformers.Gemma3ForConditionalGeneration(config).eval(), random_tokens(7)
    plain.save_pretrained(tmp_path)
    build_tokenizer().save_pretrained(tmp_path)
    assert lit_dlm.load(tmp_path).generate([prompt], max_new_tokens=6)[0].token_ids == greedy(plain, prompt)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (lambda: transformers.AutoConfig.for_model("qwen3_5").to_dict(), "qwen3_5.* model: .*linear_attention"),
        (lambda: transformers.T5Config().to_dict(), "t5 model, which is not a causal"),
        (lambda: {"model_type": "novel", "auto_map": {"AutoConfig": "a.B"}}, "'novel', which is not supported"),
    ],
)
def test_an_unsupported_architecture_is_named_before_any_weight_is_read(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config()))
    build_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(lit_dlm.UserError, match=cause) as error:
        lit_dlm.load(tmp_path)
    assert "trust_remote_code" not in str(error.value)


@pytest.mark.parametrize(("short", "context", "length"), [(1.0, 16, 7), (3.0, 64, 30)])
def test_longrope_is_used_only_as_far_as_it_is_one_function(tmp_path, caplog, short, context, length):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16, "factor": 4.0}
    rope |= {"short_factor": [short] * 4, "long_factor": [3.0] * 4}
    plain, prompt = saved(tmp_path, "llama", max_position_embeddings=64, rope_parameters=rope), random_tokens(length)
    model = lit_dlm.load(tmp_path)
    assert model.context_length == context
    assert ("RoPE changes beyond 16 tokens" in caplog.text) == (context == 16)
    answers = model.generate([prompt, random_tokens(context - 2)], max_new_tokens=6)
    assert answers[0].token_ids == greedy(plain, prompt)


def test_mistrals_own_tokenizer_file_is_passed_over(tmp_path, monkeypatch):
    saved(tmp_path, "mistral")
    load = mock.Mock(wraps=transformers.AutoTokenizer.from_pretrained)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", load)
    lit_dlm.load(tmp_path)
    assert load.call_args.kwargs["mistral_format"] is False  # mistral-common itself would pin an older NumPy
