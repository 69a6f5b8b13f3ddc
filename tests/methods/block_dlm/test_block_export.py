import runpy
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import Qwen3ForCausalLM

import lit_dlm
from lit_dlm import Autoregressive, BlockDLM
from lit_dlm.methods.block_dlm import Bidirectional, NoisyPrefix, ThresholdSampler
from tests.cli.shell import refused, run
from tests.tiny import block_causal, masked_logits, random_tokens, stock, tiny

QUESTION = "Ann has 3 pens , buys 2 ."


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported(model, options=""):
    model.save("saved")
    run(f"export saved out {options}")
    return Path("out")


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


INEXPRESSIBLE = {
    "this is a llama": {"family": "llama"},
    "token_shift": {"token_shift": True},
    "Bidirectional": {"attention": Bidirectional()},
    "blocks_from_prompt_end": {"sampler": ThresholdSampler(blocks_from_prompt_end=True)},
}


@pytest.mark.parametrize("cause", INEXPRESSIBLE)
def test_what_the_sdar_layout_cannot_express_is_refused(capsys, cause):
    tiny(BlockDLM, **INEXPRESSIBLE[cause]).save("saved")
    assert cause in refused("export saved out", capsys)
    assert not Path("out").exists()
