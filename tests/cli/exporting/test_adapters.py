"""`export --layout peft`. Expected logits are the trained model's, and PEFT opens the folder as its card says."""

import json
import re
import shutil
import textwrap
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from safetensors.torch import load_file
from torch.testing import assert_close

import lit_dlm
from lit_dlm import AdamW, Autoregressive, BlockDLM, DataModule, LoRA, UserError
from lit_dlm.backbone.layout import Layout
from lit_dlm.storage.settings import to_json
from tests.cli.shell import refused, run, weights
from tests.tiny import SIZES, block_causal, masked_logits, random_tokens, tiny

ONLY = LoRA(rank=2, alpha=6, adapters_only=True)
AS_RUN_A = "--model.lora.rank 2 --model.lora.adapters_only true --trainer.default_root_dir a"
TIED = {"tie_word_embeddings": True}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def train(method, base="base", precision="32-true", **settings):
    """Into `last.ckpt`."""
    model = method(base, optimizer=AdamW(0.03), **{"lora": ONLY, **settings})
    trainer = Trainer(max_steps=2, accelerator="cpu", precision=precision, limit_val_batches=0, **QUIET)
    trainer.fit(model, DataModule(train="train.jsonl", batch_size=2))
    trainer.save_checkpoint("last.ckpt")
    model.backbone.cast_weights(torch.float32)
    return model.eval()


def by_the_card(folder="out"):
    snippet = re.search(r"^    import torch.*?(?=^\S)", Path(folder, "README.md").read_text(), re.M | re.S)[0]
    exec(textwrap.dedent(snippet).replace("path/to/this/folder", folder), found := {})
    return found["model"]


@torch.no_grad()
def assert_exact(model, opened):
    ids = [*random_tokens(11), getattr(model, "mask_token_id", 5)]
    backbone, positions = model.backbone, torch.arange(12)
    for layout, block_size in (
        (Layout.causal(positions), 1),
        (Layout.bidirectional(positions, torch.tensor([12])), 12),
    ):
        ours = backbone.logits(backbone(torch.tensor(ids), layout))
        assert_close(masked_logits(opened, ids, block_causal(12, block_size)), ours, atol=1e-4, rtol=0)


def assert_loads_as(model, folder="out"):
    again = lit_dlm.load(folder, device="cpu")
    assert type(again) is type(model)
    assert_close(again.backbone.plain_weights(), model.backbone.plain_weights(), atol=1e-6, rtol=0)
    assert again.generate("Ann has", max_new_tokens=5)[0].text == model.generate("Ann has", max_new_tokens=5)[0].text


CASES = {
    "grown and tied": (BlockDLM, "llama", TIED, ONLY),
    "all trained and tied": (BlockDLM, "llama", TIED, LoRA(2, 6)),
    "grown": (BlockDLM, "qwen2", {}, ONLY),
    "spare row": (BlockDLM, "qwen3", {"vocab_size": 2048}, ONLY),
    "all trained": (BlockDLM, "qwen3", {}, LoRA(2, 6)),
    "autoregressive": (Autoregressive, "qwen2", TIED, ONLY),
}


@pytest.mark.slow_if(lambda case: case != "grown and tied")
@pytest.mark.parametrize("case", CASES)
def test_peft_and_load_give_the_trained_model(case, capsys):
    method, family, config, lora = CASES[case]
    tiny(Autoregressive, family, config).save("base")
    model = train(method, lora=lora)
    run("export last.ckpt out --layout peft")
    assert_exact(model, opened := by_the_card())
    assert_exact(model, opened.merge_and_unload())
    assert_loads_as(model)
    stored, said = load_file("out/adapter_model.safetensors"), capsys.readouterr().err
    assert all(weight.any() for weight in stored.values())
    assert ("PEFT cannot decode" in Path("out/README.md").read_text()) == (method is BlockDLM)
    assert "a folder on this machine" in said
    if lora.adapters_only:
        mask_rows = (method is BlockDLM) * (1 if config == TIED else 2)
        assert [x.shape for name, x in stored.items() if ".lora_" not in name] == [(1, 32)] * mask_rows
        assert "adapters_only" not in said
    else:
        size = sum(weight.nbytes for weight in stored.values()) / 1e6
        assert re.search(rf"takes {size:.2g} MB.*model.lora.adapters_only true", said)


@pytest.mark.slow
def test_pefts_own_class_finds_the_base_and_grows_it():
    from peft import AutoPeftModelForCausalLM

    tiny(Autoregressive, "llama", TIED).save("base")
    model = train(BlockDLM)
    run("export last.ckpt out --layout peft")
    assert_exact(model, AutoPeftModelForCausalLM.from_pretrained("out"))


@pytest.mark.slow
def test_a_head_with_a_bias_is_kept_whole():
    from transformers import AutoModelForCausalLM, PhiConfig

    tokenizer = tiny(Autoregressive).tokenizer
    config = PhiConfig(**SIZES, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    Autoregressive(AutoModelForCausalLM.from_config(config), tokenizer=tokenizer).save("base")
    model = train(BlockDLM)
    run("export last.ckpt out --layout peft")
    assert_exact(model, by_the_card())
    assert_loads_as(model)


@pytest.mark.slow
def test_a_base_that_training_rounded_or_reconfigured_is_loaded_likewise(capsys):
    tiny(Autoregressive).save("base")
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    model = train(BlockDLM, precision="bf16-mixed", config_overrides=rope)
    run("export last.ckpt out --layout peft")
    assert re.search(r"(?s)loaded in bfloat16.*changed the base model's config", capsys.readouterr().err)
    assert_exact(model, by_the_card())
    assert_loads_as(model)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sigma", "pdd"])
def test_a_methods_own_weights_are_kept_unless_the_base_run_has_them(trained, method, capsys):
    run(f"fit --config lab/{method}.yaml {AS_RUN_A}")
    run("test --ckpt_path a")
    capsys.readouterr()
    run("export a out --layout peft")
    assert not re.search("config|bfloat16", capsys.readouterr().err)
    model, again = (lit_dlm.load(name, device="cpu") for name in ("a", "out"))
    assert_exact(model, by_the_card())
    assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    kept = {name.partition(".")[0] for name in load_file("out/method.safetensors")}
    assert kept == {"denoiser" if method == "sigma" else "heads"}
    assert all(text in Path("out/README.md").read_text() for text in ("only lit-dlm reads", "### Test on"))


@pytest.mark.slow
def test_the_base_is_found_after_a_move_and_known_by_its_weights(capsys):
    tiny(Autoregressive).save("base")
    tiny(Autoregressive, config={"initializer_range": 0.1}).save("other")
    model = train(Autoregressive)
    Path("base").rename("it's moved")
    assert "If that has moved, name it with --base" in refused("export last.ckpt out --layout peft", capsys)
    assert "other is not the model that" in refused("export last.ckpt out --layout peft --base other", capsys)
    assert "as a plain language model" in refused("export last.ckpt out --layout peft --base last.ckpt", capsys)
    run("""export last.ckpt out --layout peft --base "it's moved" """)
    assert_exact(model, by_the_card())
    Path("far").mkdir()
    for name in ("out", "it's moved"):
        shutil.move(name, "far")
    assert_loads_as(model, "far/out")
    run("export far/out merged")
    assert_loads_as(model, "merged")
    file = Path("far/out/adapter_config.json")
    for base, cause in {"other": "another base model", "./gone": "needs its base", "far/out": "adapter too"}.items():
        file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": base}))
        with pytest.raises(UserError, match=cause):
            lit_dlm.load("far/out")


@pytest.mark.slow
def test_a_run_goes_on_from_an_adapter_and_a_damaged_one_is_refused(trained, capsys):
    run(f"fit --config lab/dlm.yaml {AS_RUN_A}")
    run("export a/model out --layout peft")
    assert "an adapter already" in refused("export out again --layout peft", capsys)
    assert "leaves its target as it is" in refused("export runs/lab-dlite again --layout peft", capsys)
    for name in ("a", "out"):
        run(f"fit --config lab/dlm.yaml --model.backbone {name} --trainer.default_root_dir after_{name}")
    assert_close(weights("after_out"), weights("after_a"))
    file = Path("out/adapter_model.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UserError, match="is damaged"):
        lit_dlm.load("out")


@pytest.mark.slow
def test_the_checkpoint_must_be_of_the_models_step_and_the_base_stored(capsys):
    fit = "fit --config lab/ar.yaml --model.lora.rank 2 --trainer.default_root_dir a --trainer.max_steps"
    run(f"{fit} 1")
    assert "needs a stored base model" in refused("export a out --layout peft", capsys)
    shutil.copy("a/checkpoints/last.ckpt", "early.ckpt")
    run(f"{fit} 2")
    shutil.copy("early.ckpt", "a/checkpoints/last.ckpt")
    assert "are of step 1" in refused("export a out --layout peft", capsys)


def test_a_model_without_adapters_apart_is_refused(capsys):
    assert "--model.lora.adapters_only true" in refused("export builtin:qwen3 out --layout peft", capsys)
    tiny(Autoregressive, lora=ONLY).save("saved")
    assert "adapters merged into the weights" in refused("export saved out --layout peft", capsys)
    assert "only for --layout peft" in refused("export saved out --base saved", capsys)


def test_the_setting_freezes_all_else_and_is_stored_only_if_it_is_set():
    model = tiny(BlockDLM, lora=ONLY)  # which grows its tables
    assert all(weight.requires_grad == (".lora_" in name) for name, weight in model.named_parameters())
    assert to_json(LoRA(2))["init_args"] == {"rank": 2, "alpha": None}
    assert to_json(ONLY)["init_args"]["adapters_only"]
