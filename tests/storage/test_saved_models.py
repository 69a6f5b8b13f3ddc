import json
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import lit_dlm
from lit_dlm import Autoregressive, BlockDLM, DataModule, LoRA, UserError
from lit_dlm.methods.block_dlm import FixedCountSampler, NoisyPrefix, TiltedMasking
from lit_dlm.storage.atomic import replacing
from lit_dlm.storage.fingerprint import fingerprint_weights
from lit_dlm.storage.settings import from_json
from lit_dlm.storage.transformer_files import mapped_layers
from tests.tiny import random_tokens, stock, tiny, write_rows

TOOL = {"type": "function", "function": {"name": "add", "parameters": {}}}


def test_settings_made_in_python_come_back_from_a_folder_and_from_a_checkpoint(tmp_path):
    settings = {
        "block_size": 3,
        "attention": NoisyPrefix(),
        "masking": TiltedMasking(0.3),
        "sampler": FixedCountSampler(tokens_per_step=2, stop_strings=("x",)),
        "optimizer": lit_dlm.AdamW(learning_rate=0.05),
        "chat_template_kwargs": {"enable_thinking": False},
        "tools": [TOOL],
    }
    model = tiny(
        BlockDLM, config={"tie_word_embeddings": True}, lora=LoRA(rank=2, alpha=8), mask_token_id=5, **settings
    )
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": f"row {index}"} for index in range(20)])
    trainer = Trainer(
        max_steps=3, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(model, DataModule(train=rows, max_length=16))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    model.save(tmp_path / "model")
    pair = [random_tokens(5)], [random_tokens(4)]
    for name in ("model", "last.ckpt"):
        loaded = lit_dlm.load(tmp_path / name, device="cpu")
        assert {key: getattr(loaded, key) for key in settings} == settings
        assert not any("lora" in name for name in loaded.state_dict())
        assert_close(loaded.score(*pair), model.score(*pair))
        assert loaded.backbone.transformer.lm_head.weight is loaded.backbone.transformer.model.embed_tokens.weight
    warm = BlockDLM(str(tmp_path / "model"))
    assert (warm.tools, warm.mask_token_id) == ([TOOL], 5)


def test_stock_transformers_opens_a_model_folder(tmp_path):
    model, ids = tiny(Autoregressive), torch.tensor([random_tokens(6)])
    model.save(tmp_path / "model")
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "model")(ids).logits, stock(model)(ids).logits)


def test_a_bf16_checkpoint_is_trained_in_fp32(tmp_path):
    model = tiny(Autoregressive)
    stock(model).bfloat16().save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    assert {parameter.dtype for parameter in BlockDLM(str(tmp_path)).parameters()} == {torch.float32}


def rewrite_weights(change):
    def damage(folder):
        weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        change(weights)
        save_file(weights, folder / "model.safetensors")

    return damage


def from_the_future(folder):
    (folder / "lit_dlm.json").write_text(json.dumps({"format_version": 99}))


DAMAGE = {
    "1 missing weights, such as model.norm.weight": rewrite_weights(lambda w: w.pop("model.norm.weight")),
    "1 unexpected weights, such as extra": rewrite_weights(lambda w: w.update(extra=torch.ones(1))),
    "1 mismatched weights": rewrite_weights(lambda w: w.update({"model.norm.weight": torch.ones(3)})),
    "Cannot read the model": lambda folder: (folder / "model.safetensors").write_bytes(b"half"),
    "tokenizer": lambda folder: [file.unlink() for file in folder.glob("tokenizer*")],
    "format version 99": from_the_future,
}


@pytest.mark.parametrize(("cause", "damage"), DAMAGE.items(), ids=DAMAGE)
def test_a_damaged_model_is_refused(tmp_path, cause, damage):
    tiny(Autoregressive).save(tmp_path / "model")
    damage(tmp_path / "model")
    with pytest.raises(UserError, match=cause):
        lit_dlm.load(tmp_path / "model")


@pytest.mark.parametrize(
    "path", ["pathlib.Path", "lit_dlm.storage.sources.Path", "lit_dlm.storage.sources.open_source"]
)
def test_only_our_own_settings_are_built_without_trust(path):
    with pytest.raises(UserError, match="trust_classes"):
        from_json({"class_path": path}, trust_classes=False)


def test_a_loaded_model_takes_no_kernels_from_the_hub(tmp_path):
    tiny(Autoregressive).save(tmp_path / "model")
    assert not lit_dlm.load(tmp_path / "model").backbone.transformer.use_kernels


def test_saving_never_replaces_a_folder_of_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="not a saved model"):
        tiny(Autoregressive).save(tmp_path)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def write_half():
        with replacing(tmp_path / "file") as partial:
            partial.write_text("half")
            raise OSError("disk full")

    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        write_half()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_a_fingerprint_sees_one_changed_weight_and_a_changed_order():
    weight = torch.randn(300, 300)
    nudged = weight.clone()
    nudged[17, 33] += 1e-3
    prints = [fingerprint_weights({"w": tensor}) for tensor in (weight, weight.clone(), nudged, weight.flip(0))]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3


@pytest.mark.parametrize("tied", [False, True])
def test_mapped_layers_are_views_of_a_bf16_file_and_train_in_fp32(tmp_path, tied):
    model = tiny(lit_dlm.Autoregressive, config={"tie_word_embeddings": tied})
    model.backbone.cast_weights(torch.bfloat16)
    model.backbone.transformer.save_pretrained(tmp_path / "bf16")
    model.tokenizer.save_pretrained(tmp_path / "bf16")
    model.save(tmp_path / "fp32")  # whose config says bf16
    with mapped_layers():
        mapped, wide = (lit_dlm.BlockDLM(str(tmp_path / name)) for name in ("bf16", "fp32"))
    assert {weight.dtype for weight in wide.parameters()} == {torch.float32}
    layers = list(mapped.backbone.transformer.model.layers.parameters())
    assert {weight.dtype for weight in layers} == {torch.bfloat16}
    if (maps := Path("/proc/self/maps")).exists():
        lines = [line for line in maps.read_text().splitlines() if line.endswith(f"{tmp_path}/bf16/model.safetensors")]
        spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
        assert all(any(weight.data_ptr() in span for span in spans) for weight in layers)

    for each in (mapped, wide):
        data = lit_dlm.DataModule("builtin:word_problems:val", batch_size=2, val_size=2)
        Trainer(max_steps=1, logger=False, enable_checkpointing=False, accelerator="cpu").fit(each, data)
    torch.testing.assert_close(mapped.state_dict(), wide.state_dict(), rtol=0, atol=0)
