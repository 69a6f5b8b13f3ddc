"""The backbone against transformers' own forward pass."""

import pytest
import torch
from torch.testing import assert_close

from lit_dlm import Autoregressive, LoRA
from lit_dlm.backbone import linear
from lit_dlm.backbone.kv.cache import KVCache, Segment, lay_out_segments
from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.kv.pages import PagePool
from lit_dlm.backbone.layout import Layout
from tests.tiny import random_tokens, stock, tiny

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8}
MODELS = {
    "llama": ("llama", {}),
    "llama with biases, tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3, one sliding layer": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "mistral": ("mistral", {}),
    "mistral, sliding": ("mistral", {"sliding_window": 6}),
    "ministral3, past its first length": (
        "ministral3",
        {"max_position_embeddings": 32, "rope_parameters": {**YARN, "llama_4_scaling_beta": 0.3}},
    ),
}
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def model(request):
    return tiny(Autoregressive, *request.param)


def packed_logits(backbone, texts):
    positions = torch.cat([torch.arange(len(text)) for text in texts])
    return backbone.logits(backbone(torch.tensor([t for text in texts for t in text]), Layout.causal(positions)))


def separate_logits(plain, texts):
    return torch.cat([plain(torch.tensor([text])).logits[0] for text in texts])


@pytest.fixture(params=["oneDNN", "no oneDNN"])
def products(request, monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST_PRODUCT", 1)
    monkeypatch.setattr(linear, "is_intel", lambda: False)
    if request.param == "no oneDNN":
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
        monkeypatch.setattr(linear, "product", None)


@pytest.mark.usefixtures("products")
def test_packed_documents_get_the_logits_and_gradients_of_transformers(model):
    texts, plain = [random_tokens(n) for n in (19, 1, 7)], stock(model)
    ours, theirs = packed_logits(model.backbone, texts), separate_logits(plain, texts)
    assert_close(ours, theirs, **CLOSE)
    for logits in (ours, theirs):
        logits.logsumexp(-1).mean().backward()
    for mine, expected in zip(model.backbone.parameters(), plain.parameters(), strict=True):
        assert_close(mine.grad, expected.grad, **CLOSE)


@pytest.mark.parametrize(("paged", "has_compiler"), [(True, True), (False, True), (True, False)])
def test_fused_cached_ragged_passes_get_the_logits_of_transformers(model, paged, has_compiler, monkeypatch):
    if not has_compiler:
        monkeypatch.setattr("lit_dlm.backbone.decoders.cpu.has_kernels", lambda: False)
    first, second = random_tokens(20), random_tokens(9)
    backbone, cache, seen = model.backbone, PagedCache(PagePool(2), 3) if paged else KVCache(3, 20), []
    with backbone.inference():
        assert not backbone.decoder().runs_modules
        for (a, b), (c, d) in [((0, 11), (0, 3)), ((11, 12), (3, 4)), ((12, 20), (4, 9))]:
            segments = [Segment.block_causal(0, a, first[a:b]), Segment.block_causal(2, c, second[c:d])]
            seen.append(backbone.logits(backbone(*lay_out_segments(cache, segments))).split([b - a, d - c]))
    ours = torch.cat([part for row in zip(*seen, strict=True) for part in row])
    assert_close(ours, separate_logits(stock(model), [first, second]), **CLOSE)


def test_adapters_merge_into_the_same_function():
    model, texts = tiny(Autoregressive, "qwen2", lora=LoRA(rank=2, alpha=6)), [random_tokens(12)]
    before = packed_logits(model.backbone, texts)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted = packed_logits(model.backbone, texts)
    assert (adapted - before).abs().max() > 0.1
    assert_close(separate_logits(stock(model), texts), adapted, **CLOSE)
    with model.backbone.inference():
        assert_close(packed_logits(model.backbone, texts), adapted, **CLOSE)


def test_lora_freezes_the_projections_and_nothing_else():
    model = tiny(Autoregressive, lora=LoRA(rank=2))
    frozen = {name.split(".")[-3] for name, p in model.named_parameters() if not p.requires_grad}
    assert frozen == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    assert sum("lora_" in name for name, _ in model.named_parameters()) == 2 * 7 * 2


def test_decoding_sees_weights_that_a_fused_optimiser_has_changed():
    model, texts = tiny(Autoregressive), [random_tokens(8)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    for _ in range(2):
        with model.backbone.inference():
            assert_close(packed_logits(model.backbone, texts), separate_logits(stock(model), texts), **CLOSE)
        packed_logits(model.backbone, texts).sum().backward()
        optimizer.step()


def test_activation_checkpointing_recomputes_and_gives_the_same_gradients():
    gradients, calls = [], []
    for checkpointing in (False, True):
        model = tiny(Autoregressive, activation_checkpointing=checkpointing)
        norm = model.backbone.transformer.model.layers[0].input_layernorm
        norm.register_forward_hook(lambda *_, key=checkpointing: calls.append(key))
        packed_logits(model.backbone, [random_tokens(9)]).square().mean().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert calls == [False, True, True]
    assert_close(*gradients)


def test_half_precision_weights_leave_the_rotary_frequencies_alone():
    model = tiny(Autoregressive)
    model.backbone.cast_weights(torch.bfloat16)
    assert model.backbone.transformer.model.rotary_emb.inv_freq.dtype == torch.float32
    assert len(model.generate([random_tokens(5)], max_new_tokens=3)[0].token_ids) == 3
