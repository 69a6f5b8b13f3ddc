"""The CPU's decoder, against transformers' layers."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from lit_dlm import Autoregressive, Sampler, UserError
from lit_dlm.backbone import linear
from lit_dlm.backbone.decoders.cpu_weights import round_to_int8
from lit_dlm.backbone.kv.cache import Segment, lay_out_segments
from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.kv.pages import PagePool
from lit_dlm.backbone.layout import Layout
from tests.cpu_kernels import TARGETS, built_for, needs_kernels
from tests.methods.dlite.drafters import greedy
from tests.tiny import random_tokens, stock, tiny

CLOSE = {"atol": 3e-4, "rtol": 1e-4}
# No size is a multiple of a vector. It is large enough for several threads to share even one token.
ODD = {"hidden_size": 150, "intermediate_size": 1801, "num_attention_heads": 6, "head_dim": 22}
ODD |= {"initializer_range": 0.08}


@pytest.fixture(params=TARGETS, scope="module")
def target(request):
    with built_for(request.param):
        yield


@pytest.fixture(params=["C", "torch"])
def body(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr("lit_dlm.backbone.decoders.cpu.has_kernels", lambda: False)


def one_row(token_ids, cache=None, start=0):
    return lay_out_segments(cache or PagedCache(PagePool(4), 1), [Segment.block_causal(0, start, token_ids)])


@pytest.mark.slow_if(lambda target, threads: target != "native" and threads != 2)
@needs_kernels
@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("window", [None, 70])
def test_padded_ragged_passes_in_a_growing_pool_get_the_logits_of_transformers(window, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    model, texts = (
        tiny(Autoregressive, "mistral", {**ODD, "sliding_window": window}),
        [random_tokens(n) for n in (330, 135)],
    )
    backbone, cache, seen = model.backbone, PagedCache(PagePool(2, most=9), slots=3), []
    cuts = [
        ((0, 63), (0, 3)),
        ((63, 64), (3, 4)),
        ((64, 326), (4, 133)),
        ((326, 327), (133, 134)),
        ((327, 330), (134, 135)),
    ]
    with backbone.inference():
        for (a, b), (c, d) in cuts:
            segments = [Segment.block_causal(0, a, texts[0][a:b]), Segment.block_causal(2, c, texts[1][c:d])]
            token_ids, layout = lay_out_segments(cache, segments)
            hidden = backbone(torch.cat([token_ids, token_ids[:2]]), layout.padded(len(token_ids) + 2, 4, 512, 8))
            assert hidden.isfinite().all()
            seen.append(backbone.logits(hidden[:-2]).split([b - a, d - c]))
    expected = torch.cat([stock(model)(torch.tensor([text])).logits[0] for text in texts])
    assert_close(torch.cat([part for row in zip(*seen, strict=True) for part in row]), expected, **CLOSE)


@needs_kernels
@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("count", [2, 30])
@pytest.mark.parametrize("window", [None, 100])
def test_any_two_ranges_are_seen_as_the_plain_decoder_sees_them(window, count, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    backbone, seen = tiny(Autoregressive, "mistral", {**ODD, "sliding_window": window}).backbone, []
    # They may overlap, be empty or come in either order.
    ranges, second_positions = torch.randint(0, 201, (count, 4)), torch.randint(0, 200, (count,))
    ranges[0] = 0
    for weights in ("packed", "plain"):
        cache, index = PagedCache(PagePool(4), 1), torch.arange(170, 170 + count)
        with backbone.inference(weights):
            backbone(*one_row(random_tokens(200), cache))
            layout = cache.lay_out(Layout(index, ranges, second_positions), index, [0], [count])
            seen.append(backbone(torch.tensor(random_tokens(count)), layout))
    assert_close(*seen, **CLOSE)


@pytest.mark.usefixtures("body")
@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize("outputs", [None, [], [4, 0, -1], [1, 2] * 20])
def test_outputs_and_taps_are_transformers_hidden_states(outputs, paged):
    model, text = tiny(Autoregressive, config={"num_hidden_layers": 4}), random_tokens(9)
    states = stock(model)(torch.tensor([text]), output_hidden_states=True).hidden_states
    expected = torch.stack([states[1][0], states[3][0], states[4][0]], dim=1)
    outputs = None if outputs is None else torch.tensor(outputs, dtype=torch.int64)
    with model.backbone.inference():
        inputs = one_row(text) if paged else (torch.tensor(text), Layout.causal(torch.arange(9)))
        found = model.backbone(*inputs, outputs, layers=[0, 2, 3])
    assert_close(found, expected if outputs is None else expected[outputs], **CLOSE)


def test_a_pass_without_outputs_still_writes_every_layers_keys():
    model, text, cache = tiny(Autoregressive), random_tokens(9), PagedCache(PagePool(1), 1)
    with model.backbone.inference():
        model.backbone(*one_row(text[:8], cache), torch.arange(0))
        logits = model.backbone.logits(model.backbone(*one_row(text[8:], cache, start=8)))
    assert_close(logits, stock(model)(torch.tensor([text])).logits[0, 8:], **CLOSE)


@needs_kernels
def test_indices_outside_the_pass_or_the_pool_are_refused():
    backbone = tiny(Autoregressive).backbone
    with backbone.inference():
        token_ids, layout = one_row(random_tokens(5))
        wrong = [
            (replace(layout, **{name: getattr(layout, name) + 999}),) for name in ("places", "table", "row_starts")
        ]
        for arguments in [*wrong, (layout, torch.tensor([5]))]:
            with pytest.raises(IndexError):
                backbone(token_ids, *arguments)


def test_threads_that_share_a_decoder_each_get_their_own_result():
    model, texts = tiny(Autoregressive, config=ODD), [random_tokens(n) for n in range(1, 40, 3)]

    def logits(text):
        with model.backbone.inference():
            return model.backbone.logits(model.backbone(*one_row(text)))

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(logits, texts))
    plain = stock(model)
    assert_close(found, [plain(torch.tensor([text])).logits[0] for text in texts], **CLOSE)


@needs_kernels
def test_a_bf16_model_computes_in_fp32_and_rounds_only_its_states():
    model, text = tiny(Autoregressive, "qwen2"), random_tokens(20)
    model.backbone.cast_weights(torch.bfloat16)
    with model.backbone.inference():
        hidden = model.backbone(*one_row(text))
        assert (hidden.dtype, model.backbone.logits(hidden).dtype) == (torch.bfloat16, torch.float32)
    expected = stock(model).float().model(torch.tensor([text])).last_hidden_state[0]
    assert_close(hidden.float(), expected, atol=1e-4, rtol=2**-8)


def test_int8_is_within_half_a_step_of_each_weight():
    weight = torch.randn(10, 64) * torch.logspace(-3, 1, 10)[:, None]
    weight[3] = 0
    integers, scales = round_to_int8(weight)
    # The step is 1/127 of the largest weight, rounded to bf16.
    assert ((integers * scales[:, None] - weight).abs() <= 0.51 * weight.abs().amax(1, keepdim=True) / 127).all()


@pytest.mark.usefixtures("body")
def test_int8_decodes_the_rounded_model_and_leaves_the_exact_one_alone():
    model, prompt = tiny(Autoregressive, "qwen2"), random_tokens(19)
    rounded = stock(model)
    for layer in rounded.modules():
        if isinstance(layer, torch.nn.Linear):
            integers, scales = round_to_int8(layer.weight.detach())
            layer.weight.data = integers * scales[:, None]
    with model.backbone.inference("int8"):
        logits = model.backbone.logits(model.backbone(*one_row(prompt)))
    assert_close(logits, rounded(torch.tensor([prompt])).logits[0], **CLOSE)
    assert len(model.generate([prompt], int8=True, max_new_tokens=8)[0].token_ids) == 8
    assert model.generate([prompt], max_new_tokens=8)[0].token_ids == greedy(stock(model), prompt, 8)


def test_int8_is_refused_where_it_would_do_nothing():
    model = tiny(Autoregressive)
    model.backbone.cast_weights(torch.float16)
    with pytest.raises(UserError, match="int8 decoding needs"):
        model.generate("hi", int8=True)
    with pytest.raises(UserError, match="compile and int8"):
        Sampler(int8=True, compile=True)


def test_without_a_compiler_one_line_says_so(monkeypatch, caplog):
    monkeypatch.setattr(linear.cpu, "build_failure", lambda: "no cc")
    monkeypatch.setattr(logging.getLogger("lit_dlm"), "propagate", True)
    model, prompt = tiny(Autoregressive), random_tokens(9)
    linear.has_kernels.cache_clear()
    try:
        with caplog.at_level(logging.INFO, logger="lit_dlm"):
            assert model.generate([prompt], max_new_tokens=8)[0].token_ids == greedy(stock(model), prompt, 8)
    finally:
        linear.has_kernels.cache_clear()
    assert caplog.text.count("no cc") == 1
