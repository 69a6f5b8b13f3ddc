"""A BlockDLM that is an autoregressive model too, against stock transformers under dense masks."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import lit_dlm
from lit_dlm import Autoregressive, BlockDLM, DLiteDrafter, LoRA, Sampler, UserError
from lit_dlm.data.batching.batch import Batch
from lit_dlm.methods.block_dlm import CausalPrefix, CleanPrefix, SelfSpeculativeSampler, ThresholdSampler
from lit_dlm.methods.shared.blocks import Answers
from tests.cli.shell import refused, run
from tests.tiny import chat, documents, masked_logits, random_tokens, stock, tiny, whole_batch

B = 4
CLOSE = {"atol": 2e-4, "rtol": 1e-4}
PROMPTS = [random_tokens(length) for length in (3, 18, 1)]
CHATS = [chat(random_tokens(5), random_tokens(8)), chat(*map(random_tokens, (2, 4, 3, 12)))]
ADAPTED = {"draft_rank": 2, "sampler": SelfSpeculativeSampler()}
ALL_MASKS = CausalPrefix(random_offset=False, fully_masked=1)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def joint(family="qwen3", config=None, attention=CausalPrefix(), **settings):
    return tiny(BlockDLM, family, config, block_size=B, attention=attention, **settings)


def block_logits(plain, text, block, shift=False):
    """[B, V] of a block after a causal text."""
    index = torch.arange(len(text) + B)
    logits = masked_logits(plain, text + block, (index[:, None] >= index) | (index[:, None] >= len(text)))
    return logits[len(text) - shift :][:B]


def next_token_loss(plain):
    sums = []
    for ids, supervised in CHATS:
        ids = torch.tensor(ids)
        sums.append(F.cross_entropy(plain(ids[None]).logits[0, :-1], ids[1:], reduction="none")[supervised[1:]])
    return torch.cat(sums).mean()


def tokens(model, **settings):
    return [one.token_ids for one in model.generate(PROMPTS, max_new_tokens=10, **settings)]


@pytest.mark.parametrize("shift", [False, True])
def test_the_loss_is_the_next_token_loss_and_a_share_of_the_masked_one(shift):
    model = joint(attention=ALL_MASKS, token_shift=shift)
    plain, masks, batch = stock(model), [model.mask_token_id] * B, whole_batch(documents(*CHATS))
    masked = [
        F.cross_entropy(block_logits(plain, ids[:start], masks, shift), torch.tensor(ids[start : start + B]))
        for (ids, _), starts in zip(CHATS, [(5, 9), (2, 9, 13, 17)], strict=True)
        for start in starts
    ]
    ar, diffusion = next_token_loss(plain), torch.stack(masked).mean()
    assert_close(model(batch), {"loss": ar + 0.3 * diffusion, "ar": ar, "diffusion": diffusion}, **CLOSE)
    total, count = model.measures(batch)["ar_loss"]
    assert_close(total / count, ar, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, ADAPTED])
def test_the_shares_of_a_step_add_up_to_it(settings):
    model, whole = joint(attention=CausalPrefix(fully_masked=0.3), **settings), documents(*CHATS)
    parts = [model(Batch(whole, share, 0)) for share in (range(1), range(1, 2), range(2, 2))]
    assert_close({name: sum(part[name] for part in parts) for name in parts[0]}, model(whole_batch(whole)), **CLOSE)
    parts[-1]["loss"].backward()
    assert [name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None] == []


def test_an_answers_first_block_starts_with_it_and_the_second_anywhere_in_the_first():
    answers, seen = Answers.find(documents(chat([1], [2] * 9)), ()), set()
    for seed in range(30):
        blocks = CausalPrefix().cut_for_training(answers, B, torch.Generator().manual_seed(seed))
        seen.add(tuple(blocks.start.tolist()))
    assert seen == {(1, 5, 9), (1, 4, 8), (1, 3, 7), (1, 2, 6)}


@pytest.mark.parametrize("shift", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_decoding_by_confidence_fills_in_blocks_from_the_prompts_end_after_causal_text(shift):
    model = joint(token_shift=shift, sampler=ThresholdSampler(threshold=0.12))
    plain, mask, expected = stock(model), model.mask_token_id, []
    for prompt in PROMPTS:
        text = list(prompt)
        for _ in range(3):
            block = torch.full((B,), mask)
            while (block == mask).any():
                logits = block_logits(plain, text, block.tolist(), shift).index_fill(1, torch.tensor(mask), -torch.inf)
                confidence, best = logits.softmax(-1).max(-1)
                confidence = confidence.where(block == mask, -1)
                block = best.where((confidence >= 0.12) | (confidence == confidence.max()), block)
            text += block.tolist()
        expected.append(text[len(prompt) :][:10])
    assert tokens(model) == tokens(model) == expected  # the second time from cached prompts


@pytest.mark.slow
def test_it_scores_and_embeds_as_the_causal_model_that_its_folder_is_and_can_be_a_target():
    model, text = joint(), torch.tensor([random_tokens(9)])
    model.save("saved")
    output = AutoModelForCausalLM.from_pretrained("saved")(text, output_hidden_states=True)
    exact = -F.cross_entropy(output.logits[0, 2:-1], text[0, 3:], reduction="sum")
    assert_close(model.score([text[0, :3].tolist()], [text[0, 3:].tolist()])[0], exact, **CLOSE)
    assert_close(model.embed(text.tolist()), output.hidden_states[-1].mean(1), **CLOSE)
    assert "as a causal model, and rightly" in Path("saved/README.md").read_text()
    assert tokens(DLiteDrafter("saved", feature_count=1, layers=1)) == tokens(model, sampler=Sampler())


@pytest.mark.slow_if(lambda settings: "whole_prompt" in str(settings))
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"attention": CleanPrefix(), "sampler": SelfSpeculativeSampler()}, "unless its attention is CausalPrefix"),
        ({"attention": CleanPrefix(), **ADAPTED}, "set attention to CausalPrefix"),
        ({"draft_rank": 2}, "set sampler to SelfSpeculativeSampler"),
        ({**ADAPTED, "draft_rank": 0}, "at least 1"),
        ({**ADAPTED, "lora": LoRA(2)}, "lora does not apply"),
        ({"sampler": ThresholdSampler(whole_prompt=True)}, "set sampler.whole_prompt to false"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(settings, cause):
    with pytest.raises(UserError, match=cause):
        joint(**settings).generate("hi")


# Adapters that only drafts use


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_adapters_are_a_low_rank_change_of_the_output_projections_at_the_masks(checkpointing):
    model = joint(attention=ALL_MASKS, activation_checkpointing=checkpointing, **ADAPTED)
    for weight in model.adapters.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    plain, (ids, supervised) = stock(model), chat(random_tokens(5), random_tokens(B))
    is_mask = torch.tensor(supervised)[:, None]
    for layer, down, up in zip(plain.model.layers, model.adapters.down, model.adapters.up, strict=True):
        layer.self_attn.o_proj.register_forward_hook(
            lambda linear, args, out, down=down, up=up: out + is_mask * (args[0] @ (linear.weight @ up @ down).T)
        )
    inputs = torch.where(is_mask, model.adapters.mask, plain.model.embed_tokens(torch.tensor(ids)))
    visible = torch.ones(9, 9).tril().bool() | is_mask
    logits = plain(inputs_embeds=inputs[None], attention_mask=-1e30 * ~visible[None, None]).logits[0, 5:]
    expected, found = F.cross_entropy(logits, torch.tensor(ids[5:])), model(whole_batch(documents((ids, supervised))))
    assert_close(found["loss"], expected, **CLOSE)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    assert set(trained) == set(model.adapters.parameters())
    assert_close(torch.autograd.grad(found["loss"], trained), torch.autograd.grad(expected, trained), **CLOSE)

    drafted, head = [], model.backbone.logits
    model.backbone.logits = lambda hidden: drafted.append(head(hidden)) or drafted[-1]
    model.generate([ids[:5]], max_new_tokens=1)
    assert_close(drafted[0], logits, **CLOSE)


@pytest.mark.slow
def test_training_adapters_leaves_every_weight_and_the_vocabulary_as_they_were(caplog):
    tiny(Autoregressive).save("original")
    flags = "--model.attention CausalPrefix --model.draft_rank 2 --model.sampler SelfSpeculativeSampler"
    data = "--data.train builtin:word_problems:val --data.batch_size 2 --trainer.max_steps 3"
    run(f"fit --model BlockDLM --model.backbone original {flags} {data} --trainer.default_root_dir run")
    assert_close(load_file("run/model/model.safetensors"), load_file("original/model.safetensors"), rtol=0, atol=0)
    model, original = lit_dlm.load("run"), lit_dlm.load("original")
    assert len(model.tokenizer) == len(original.tokenizer)
    assert all(weight.any() for weight in model.adapters.up)
    assert tokens(model) == tokens(original)
    BlockDLM("run", attention=CausalPrefix())
    assert "adapters for drafting, which are left out" in caplog.text
    tiny(BlockDLM).save("blocks")
    with pytest.raises(UserError, match="nothing to draft for"):
        BlockDLM("blocks", attention=CausalPrefix(), **ADAPTED)


# Exports


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mistral", "ministral3"])
def test_the_nemotron_layout_has_its_names_and_loads_with_or_without_our_description(family):
    config = {"tie_word_embeddings": family == "llama"} | ({"sliding_window": None} if family == "mistral" else {})
    model = joint(family, config, sampler=ThresholdSampler(threshold=0.12))
    model.save("saved")
    run("export saved out")
    weights, stated = load_file("out/model.safetensors"), json.loads(Path("out/config.json").read_text())
    expected = {name.replace("model.", "encoder.", 1): x for name, x in stock(model).state_dict().items()}
    expected["diffusion_head.weight"] = expected.pop("lm_head.weight")
    assert_close(weights, expected, rtol=0, atol=0)
    assert (stated["architectures"], stated["tie_word_embeddings"]) == (["NemotronLabsDiffusionModel"], False)
    assert (stated["block_size"], stated["mask_token_id"]) == (B, model.mask_token_id)
    assert json.loads(Path("out/generation_config.json").read_text())["diffusion_confidence_threshold"] == 0.12
    assert tokens(lit_dlm.load("out")) == tokens(model)
    Path("out/lit_dlm.json").unlink()
    foreign = lit_dlm.load("out")
    assert foreign.backbone.transformer.config.model_type == family.replace("mistral", "llama")
    assert tokens(foreign, threshold=0.12) == tokens(model)
    assert tokens(DLiteDrafter("out", feature_count=1, layers=1)) == tokens(model, sampler=Sampler())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config", "settings", "cause"),
    [
        ("qwen3", None, {}, "this is a qwen3"),
        ("llama", None, {"token_shift": True}, "token_shift"),
        ("llama", None, ADAPTED, "draft_rank"),
        ("llama", {"mlp_bias": True}, {}, "biases"),
        ("mistral", {"sliding_window": 5}, {}, "sliding window"),
    ],
)
def test_what_no_block_layout_can_express_is_exported_as_a_causal_model(family, config, settings, cause, capsys):
    model = joint(family, config, **settings)
    model.save("saved")
    assert cause in refused("export saved out --layout nemotron", capsys)
    for layout in ("sdar", "transformers"):
        assert "use --layout causal." in refused(f"export saved out --layout {layout}", capsys)
    run("export saved out")
    theirs = AutoModelForCausalLM.from_pretrained("out").generate(torch.tensor(PROMPTS[:1]), max_new_tokens=10)
    assert theirs[0, 3:].tolist() == tokens(model, sampler=Sampler())[0]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["causal", "nemotron"])
def test_a_model_that_reads_clean_text_in_blocks_has_no_causal_layout(layout, capsys):
    joint("llama", attention=CleanPrefix()).save("saved")
    assert "CausalPrefix" in refused(f"export saved out --layout {layout}", capsys)
