"""Drafters in other programs' layouts. test_speculators.py compares DFlash and DSpark with another program."""

import json
import shlex
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RotaryEmbedding, apply_rotary_pos_emb

import lit_dlm
from lit_dlm.errors import UserError
from lit_dlm.methods.dlite import LayerConfig, MarkovHead, RefiningHead, SingleStage
from lit_dlm.methods.dlite.building import _named_layers
from tests.cli.shell import refused, run
from tests.methods.dlite.drafters import DFLASH, DSPARK, RAW, SLIDING, K, draft_logits, drafter_for, greedy, shaken
from tests.tiny import random_tokens, write_rows

TEXT, ANCHORS = random_tokens(20), [1, 12]
DLITE = {**RAW, "target_layers": [0, 2]}
LAYOUTS = {
    "DFlash": (DFLASH, ""),
    "DSpark": ({**DSPARK, "vocabulary_size": 100, "layer_config": SLIDING}, ""),
    "DSpark for speculators": ({**DSPARK, "history": 4}, "--layout speculators"),
    "DLite": (DLITE, ""),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def released(settings, flags=""):
    """A drafter and its target. The folder `out` has only what others' releases have."""
    model, plain = drafter_for(Path(), **settings)
    shaken(model).save("ours")
    run(f"export ours out {flags}")
    for file in Path("out").iterdir():
        if file.name not in ("config.json", "model.safetensors"):
            file.unlink()
    return model, plain


def edit(config=None, weights=None):
    """None takes a key or weight out."""
    for changes, file in ((config, Path("out/config.json")), (weights, Path("out/model.safetensors"))):
        is_config = file.suffix == ".json"
        stored = json.loads(file.read_text()) if is_config else {k: x.clone() for k, x in load_file(file).items()}
        kept = {key: value for key, value in (stored | (changes or {})).items() if value is not None}
        file.write_text(json.dumps(kept)) if is_config else save_file(kept, file)


def test_the_named_taps_are_those_of_the_released_drafters():
    assert _named_layers("dflash", 5, 36) == [1, 9, 17, 25, 33]
    assert _named_layers("dlite", 14, 36) == [0, 1, 4, 7, 10, 13, 16, 19, 22, 25, 28, 31, 34, 35]


@pytest.mark.slow_if(lambda flags: flags)
@pytest.mark.parametrize(("settings", "flags"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_release_loads_from_its_config_and_weights_alone_and_decodes(settings, flags):
    model, plain = released(settings, flags)
    loaded = lit_dlm.load("out", target="target")
    assert_close(draft_logits(loaded, TEXT, ANCHORS), draft_logits(model, TEXT, ANCHORS))
    assert loaded.generate([TEXT], max_new_tokens=9)[0].token_ids == greedy(plain, TEXT, 9)


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "flags"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_release_trains_further_and_exports_again(settings, flags):
    released(settings, flags)
    write_rows(Path("rows.jsonl"), [{"question": f"{a} + 1 ?", "answer": f"It is {a + 1} ."} for a in range(8)])
    data = "--data.train rows.jsonl --data.batch_size 4 --trainer.max_steps 2 --model.optimizer.learning_rate 1e-3"
    run(f"fit --ckpt_path out --model.target target {data} --trainer.default_root_dir tuned")
    run(f"export tuned again {flags}")
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("out", "again"))
    assert before.keys() == after.keys()
    assert 0 < max(float((before[name].float() - after[name].float()).abs().max()) for name in before) < 0.003
    assert lit_dlm.load("again").settings()["init_args"]["head"] == lit_dlm.load("ours").settings()["init_args"]["head"]


@pytest.mark.parametrize(("position", "version"), [(0, "dlite_v1"), (1, "dlite_v2")])
@torch.no_grad()
def test_the_dlite_layout_computes_what_its_description_says(position, version):
    """With transformers' Qwen3 modules, from the files alone."""
    model, plain = released({**DLITE, "anchor_position": position})
    stated, weights, place = json.loads(Path("out/config.json").read_text()), load_file("out/model.safetensors"), 12
    config, own = Qwen3Config(**stated), stated["dlite_config"]
    assert (own["architecture_version"], stated["block_size"], own["chs_num_layers"]) == (version, K + 1, 2)

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config.rms_norm_eps)

    def linear(name, *inputs):
        name = f"sequential_head.{name}"
        return F.linear(torch.cat(inputs), weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    states = plain(torch.tensor([TEXT]), output_hidden_states=True).hidden_states
    taps = torch.stack([states[layer + 1][0, place - 1] for layer in own["target_layer_ids"]])
    slots = norm(taps + weights["layer_depth_embedding.weight"][own["target_layer_ids"]], "context_norm")
    x = plain.model.embed_tokens(torch.tensor([TEXT[place]] + [own["mask_token_id"]] * K))
    rotation = Qwen3RotaryEmbedding(config)(x, torch.tensor([[0, 0, *range(position, position + K + 1)]]))
    for index in range(config.num_hidden_layers):
        layer, prefix = Qwen3DecoderLayer(config, index), f"layers.{index}."
        layer.load_state_dict({name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)})
        attention, both = layer.self_attn, torch.cat([slots, layer.input_layernorm(x)])
        q, k, v = (
            getattr(attention, f"{name}_proj")(both).unflatten(-1, (-1, config.head_dim)).transpose(0, 1)[None]
            for name in "qkv"
        )
        q, k = apply_rotary_pos_emb(attention.q_norm(q), attention.k_norm(k), *rotation)
        mixed = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)[0].transpose(0, 1).flatten(1)
        x = x + attention.o_proj(mixed[len(slots) :])
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    state, expected = torch.zeros(own["sequential_rank"]), []
    for hidden, token in zip(norm(x[1:], "norm"), TEXT[place:], strict=False):
        g, c = linear("state_proj", state, weights["sequential_head.prev_token_embedding.weight"][token]).chunk(2)
        state = g.sigmoid() * state + (1 - g.sigmoid()) * c.tanh()
        expected.append(linear("output_proj", linear("state_hidden_mlp", state, hidden)))
    for drafter in (model, lit_dlm.load("out", target="target")):
        assert_close(draft_logits(drafter, TEXT, [place])[0], torch.stack(expected), atol=1e-4, rtol=0)


def test_the_commands_name_only_engines_that_can_serve_it_and_keep_a_name_whole(capsys):
    drafter_for(Path("my 'models'"), **DFLASH, vocabulary_size=100)[0].save("ours")
    run("export ours 'the $export'")
    printed = capsys.readouterr()
    comment, command = printed.out.splitlines()
    *start, config = shlex.split(command)
    assert (comment, start) == ("# vLLM", ["vllm", "serve", str(Path("my 'models'/target").resolve()), start[3]])
    expected = {"method": "dflash", "model": str(Path("the $export").resolve()), "num_speculative_tokens": K}
    assert json.loads(config) == expected
    assert printed.err.count("cannot serve this drafter as it is: train it without vocabulary_size.") == 2


@pytest.mark.parametrize(
    ("settings", "causes"),
    [
        ({}, ["normalise_inputs must be false", "mask_token_id must be set", "dlite_released.yaml", "dflash.yaml"]),
        ({**DLITE, "width": 16, "history": 3, "head": RefiningHead(4)}, ["width", "history must be 0", "head must"]),
        ({**DFLASH, "target_layers": "even"}, ["target_layers must leave out the last, 2", "dflash.yaml"]),
        ({**DFLASH, "target_layers": [1, 0]}, ["target_layers must rise"]),
        ({**DFLASH, "layer_config": LayerConfig(causal_layers=[0])}, ["causal_layers must be"]),
    ],
)
def test_a_refusal_names_each_setting_and_what_to_train(settings, causes):
    with pytest.raises(UserError) as refusal:
        drafter_for(Path(), **settings)[0].as_export()
    assert [cause for cause in causes if cause not in str(refusal.value)] == []


def test_a_release_needs_its_target_named_and_of_its_sizes(capsys):
    released(DFLASH)
    assert "does not name its target" in refused("export out again", capsys)
    drafter_for(Path("deeper"), config={"num_hidden_layers": 4})
    assert "whose depth is 3, and this one's is 4" in refused("export out again --target deeper/target", capsys)


def test_what_we_cannot_compute_is_refused_by_name():
    model, _ = released(DSPARK)
    kept = {file: file.read_bytes() for file in Path("out").iterdir()}
    table = model.backbone.token_embeddings.detach()
    for cause, config, weights in [
        ("markov_head_type 'gated'", {"markov_head_type": "gated"}, {}),
        ("attention_bias True", {"attention_bias": True}, {}),
        ("kind eagle3", {"speculators_model_type": "eagle3"}, {}),
        ("kind dflash2", {"architectures": ["DFlash2DraftModel"]}, {}),
        ("num_target_layers '3'", {"num_target_layers": "3"}, {}),
        ("before its final norm", {"speculators_model_type": "dspark", "aux_hidden_state_layer_ids": [1, 3]}, {}),
        ("only reorders", {}, {"d2t": torch.tensor([1, -1] + [0] * (len(table) - 2))}),
        ("block_size None", {"block_size": None}, {}),
        ("no list of layers", {"dflash_config": {"target_layer_ids": [-1]}}, {}),
        ("cannot have the RoPE", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, {}),
        ("lacks the weight fc.weight", {}, {"fc.weight": None}),
        ("unexpected weights, such as layers.0.sink", {}, {"layers.0.sink": torch.ones(1)}),
        ("embed_tokens of out is not this target's", {}, {"embed_tokens.weight": table.flip(0)}),
        ("lm_head of out is not this target's", {}, {"lm_head.weight": table.clone()}),
        ("d2t that does not lead", {}, {"d2t": torch.tensor([1, 0])}),
    ]:
        edit(config, weights)
        with pytest.raises(UserError, match=cause):
            lit_dlm.load("out", target="target")
        for file, content in kept.items():
            file.write_bytes(content)


def test_a_release_in_bf16_with_older_keys_the_targets_tables_and_a_mask_of_its_own():
    model, plain = released({**DFLASH, "config": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}})
    tables = {"embed_tokens.weight": plain.model.embed_tokens.weight, "lm_head.weight": plain.lm_head.weight}
    edit({"rope_parameters": None}, {name: table.detach().bfloat16() for name, table in tables.items()})
    mask = model.drafter.mask_embedding.normal_()
    torch.save({"mask_token_id": 251, "embedding": mask}, "out/mask_embedding.pt")
    assert_close(draft_logits(lit_dlm.load("out", target="target"), TEXT, ANCHORS), draft_logits(model, TEXT, ANCHORS))
    run("export out again --target target")
    assert_close(torch.load("again/mask_embedding.pt")["embedding"], mask)


def test_a_mask_row_that_is_only_rounded_is_the_targets_and_one_of_its_own_is_an_obstacle_at_once():
    _, plain = released(DSPARK)
    table = plain.model.embed_tokens.weight.detach().bfloat16()
    edit(weights={"embed_tokens.weight": table})
    assert lit_dlm.load("out", target="target").as_export().commands
    edit(weights={"embed_tokens.weight": table.index_fill(0, torch.tensor(251), 1)})
    with pytest.raises(UserError, match="mask embedding that it came with"):
        lit_dlm.load("out", target="target").as_export()


@pytest.mark.parametrize("name", ["ours", "out"])
def test_starting_from_a_drafter_keeps_its_mask_and_warns_of_other_inputs(name, caplog):
    _, plain = released(DFLASH)
    settings = {**DFLASH, "backbone": name, "draft_length": K, "layers": 2, "recipe": SingleStage()}
    caplog.clear()
    assert lit_dlm.DLiteDrafter("target", **settings | {"mask_token_id": "auto"}).mask_token_id == 251
    assert "was trained with" not in caplog.text
    model = lit_dlm.DLiteDrafter("target", **settings | {"mask_token_id": 7, "target_layers": [0, 2]})
    assert "was trained with target_layers [0, 1], not [0, 2]; mask_token_id 251, not 7." in caplog.text
    assert_close(model.drafter.mask_embedding, plain.model.embed_tokens.weight[7])


def test_windows_and_causality_are_read_as_vllm_reads_them():
    released(DFLASH)
    sliding = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "use_swa": None}
    for config, history, expected in [
        ({"is_causal": None, "use_swa": True, "swa_window_size": 6}, 6, [(None, False)] * 2),
        ({"layer_types": None}, 6, [(None, False)] * 2),
        ({**sliding, "swa_window_size": None}, "all", [(None, False), (9, True)]),
        ({"causal": True}, "all", [(None, True), (9, True)]),
    ]:
        edit(config)
        model = lit_dlm.load("out", target="target")
        assert (model.history, [model.drafter.reach(layer) for layer in (0, 1)]) == (history, expected)


def test_an_export_warns_of_what_the_engines_would_do_otherwise():
    settings = {**DFLASH, "history": 3, "config_overrides": {"rms_norm_eps": 0.1}}
    warnings = " ".join(drafter_for(Path(), "qwen2", **settings)[0].as_export().warnings)
    assert [cause in warnings for cause in ("a qwen2", "config_overrides", "window of 3")] == [True] * 3
    assert drafter_for(Path(), **DFLASH)[0].as_export().warnings == ()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"target_layers": [0, 3]}, "different layers from 0 to 2"),
        ({"target_layers": "dflash"}, "4 layers or more"),
        ({"mask_token_id": 10**6}, "mask_token_id must be"),
        ({"layer_config": SLIDING}, "need composition none"),
        ({**DFLASH, "layer_config": LayerConfig(causal_layers=[2])}, "from 0 to 1"),
        ({"layer_config": LayerConfig(num_key_value_heads=3)}, "does not divide"),
        ({"layer_config": LayerConfig(rope_parameters={"rope_type": "llama3", "rope_theta": 1e4})}, "not whole"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, cause):
    with pytest.raises(UserError, match=cause):
        drafter_for(Path(), **settings)


def test_a_drafter_without_the_newer_settings_is_stored_without_them():
    """As in tests/storage/fixtures/v1, so that its runs and predictions keep their identity."""
    stored = drafter_for(Path(), head=MarkovHead(4))[0].settings()["init_args"]
    assert not stored.keys() & {"target_layers", "layer_config", "normalise_inputs", "mask_token_id", "anchor_position"}
    assert stored["head"]["init_args"] == {"rank": 4}
