"""The Triton decoder against transformers, on a GPU if there is one and else in the interpreter."""

import copy
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_dlm import Autoregressive, LoRA
from lit_dlm.backbone.decoders import gpu
from lit_dlm.backbone.kv.cache import KVCache, Segment, lay_out_segments
from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.kv.pages import PagePool
from lit_dlm.backbone.layout import Layout
from lit_dlm_kernels.decoder import Options
from tests.backbone.test_parity import MODELS
from tests.kernels.decoder.test_decoder_kernels import DTYPES, each_dtype, exact_dots, rounded_to_255_levels
from tests.kernels.harness import DEVICE
from tests.tiny import SHARED_DATA, SMOL, random_tokens, read_rows, stock, tiny

# The error of a token's logits as a share of their length. The tiny models' wide weights magnify rounding.
TOLERANCES = {torch.float16: 0.02, torch.bfloat16: 0.16}
# The interpreter's time goes by the number of programs.
OPTIONS = Options(key_splits=None if DEVICE == "cuda" else 2)
ODD = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 24}
CASES = {name: {"family": family, "config": config} for name, (family, config) in MODELS.items()} | {
    "odd sizes": {"family": "llama", "config": ODD | {"initializer_range": 0.15}},
    "adapters": {"family": "qwen2", "lora": LoRA(rank=2, alpha=6)},
    "int8": {"family": "qwen3", "int8": True},
    "cuBLAS alone": {"family": "qwen3", "options": Options(triton_matmuls=False, key_splits=2)},
}
QUICK_CASES = ("llama with biases, tied", "qwen3, one sliding layer")


@pytest.fixture
def call(request):
    return request.getfixturevalue("with_triton")


def round_linear_layers(plain):
    """A tied head gets a weight of its own, so the input embeddings stay exact."""
    for module in plain.modules():
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(rounded_to_255_levels(module.weight), requires_grad=False)


def build(dtype, family="qwen3", config=None, int8=False, options=OPTIONS, **settings):
    """A backbone in `dtype`, its Triton decoder, and transformers' fp32 model of the same rounded weights."""
    from lit_dlm.backbone.decoders.gpu_layers import TritonDecoder

    model = tiny(Autoregressive, family, config, **settings).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.copy_((0.1 * torch.randn_like(weight) if "lora_B" in name else weight).to(dtype))
    plain, backbone = stock(model).requires_grad_(False), model.backbone
    if int8:
        round_linear_layers(plain)
    backbone.to(DEVICE).cast_weights(dtype)
    decoder = TritonDecoder(backbone.transformer, lora_scale=backbone.lora_scale, int8=int8, options=options)
    return backbone, decoder, plain


def new_cache(pages=12):
    return PagedCache(PagePool(pages), slots=4)


@torch.inference_mode()
def run(backbone, decoder, cache, *rows, padding=None):
    """Each row's logits, after a pass over rows of (slot, start, tokens)."""
    token_ids, layout = lay_out_segments(cache, [Segment.block_causal(*row) for row in rows])
    count = len(token_ids)
    if padding:
        token_ids, layout = nn.functional.pad(token_ids, (0, padding[0] - count)), layout.padded(*padding)
    with backbone.inference(decoder):
        logits = backbone.logits(backbone(token_ids, layout))
    assert logits.isfinite().all()
    return logits[:count].split([len(tokens) for *_, tokens in rows])


def assert_near(actual, expected, dtype):
    assert actual.shape == expected.shape
    assert ((actual.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < TOLERANCES[dtype]


def check_parity(dtype, **case):
    backbone, decoder, plain = build(dtype, **case)
    first, second, cache = random_tokens(24), random_tokens(9), new_cache()
    passes = [
        run(backbone, decoder.for_prefill(), cache, (0, 0, first[:11]), (2, 0, second[:3])),
        run(backbone, decoder, cache, (0, 11, first[11:]), (2, 3, second[3:]), padding=(24, 3, 16, 2)),
    ]
    for text, parts in zip((first, second), zip(*passes, strict=True), strict=True):
        assert_near(torch.cat(parts), plain(torch.tensor([text])).logits[0], dtype)


@each_dtype
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK_CASES else pytest.mark.slow) for name in CASES]
)
def test_prefill_and_a_padded_pass_get_the_logits_of_transformers(call, dtype, name):
    call(check_parity, dtype, **CASES[name])


def check_wide_pass(dtype, **case):
    backbone, decoder, plain = build(dtype, **case)
    text = random_tokens(140)
    (logits,) = run(backbone, decoder, new_cache(), (1, 0, text), padding=(150, 2, 140, 4))
    assert_near(logits, plain(torch.tensor([text])).logits[0], dtype)


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize("name", ["mistral, sliding", "int8", "adapters"])
def test_a_wide_pass_gets_the_logits_of_transformers(call, dtype, name):
    call(check_wide_pass, dtype, **CASES[name])


def check_other_layouts(dtype):
    backbone, decoder, plain = build(dtype, **CASES["qwen3, one sliding layer"])
    text, outputs = random_tokens(12), torch.tensor([11, 4])
    expected, layout = plain(torch.tensor([text]), output_hidden_states=True), Layout.causal(torch.arange(12))
    with backbone.inference(decoder):
        tapped = backbone(torch.tensor(text), layout, outputs, layers=[0, 1])
        assert backbone.logits(backbone(torch.tensor(text), layout, outputs[:0])).shape == (0, backbone.vocab_size)
    assert tapped.dtype == dtype
    assert_near(tapped, torch.stack(expected.hidden_states[1:], dim=2)[0, outputs], dtype)
    assert_near(run(backbone, decoder, KVCache(2, 12), (1, 0, text))[0], expected.logits[0], dtype)


@each_dtype
def test_layouts_without_pages_tapped_layers_and_no_outputs_are_served(call, dtype):
    call(check_other_layouts, dtype)


# On a GPU the sizes are large enough for split matmuls, and for cuBLAS to choose among its kernels.
LARGE = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "head_dim": 128}
BITS_CONFIG = LARGE | {"initializer_range": 0.03} if DEVICE == "cuda" else {"num_key_value_heads": 1}
WINDOW = {"use_sliding_window": True, "sliding_window": 70, "layer_types": ["full_attention", "sliding_attention"]}


@exact_dots()
def check_same_bits(dtype, length, **case):
    backbone, decoder, _ = build(dtype, config=BITS_CONFIG | WINDOW, **case)
    prompt, answer, other = random_tokens(length), random_tokens(3), random_tokens(100)
    cache = new_cache()
    run(backbone, decoder.for_prefill(), cache, (1, 0, prompt))
    alone = torch.cat([run(backbone, decoder, cache, (1, length + at, [token]))[0] for at, token in enumerate(answer)])
    as_drafts = run(backbone, decoder, cache, (1, length, answer + other[:17]))[0]
    in_a_batch = run(backbone, decoder, cache, (0, 0, other), (1, length, answer), padding=(128, 5, 100, 16))[1]
    assert torch.equal(as_drafts[:3], alone)
    assert torch.equal(in_a_batch, alone)


@each_dtype
@pytest.mark.parametrize(
    ("length", "case"),
    [
        (62, {}),
        pytest.param(190, {}, marks=pytest.mark.slow),
        pytest.param(62, {"int8": True, "lora": LoRA(rank=4)}, marks=pytest.mark.slow),
    ],
)
def test_a_token_has_the_same_bits_alone_among_drafts_and_in_a_padded_batch(call, dtype, length, case):
    call(check_same_bits, dtype, length, **case)


@exact_dots()
def check_prefill_bits(dtype):
    backbone, decoder, _ = build(dtype, config=BITS_CONFIG | WINDOW)
    prompt, prefill, cache = random_tokens(90), decoder.for_prefill(), new_cache()
    (whole,) = run(backbone, prefill, new_cache(), (0, 0, prompt))
    chunks = [
        run(backbone, prefill, cache, (0, 0, random_tokens(230)), (1, 0, prompt[:50]))[1],
        run(backbone, prefill, cache, (1, 50, prompt[50:89]))[0],
        run(backbone, prefill, cache, (1, 89, prompt[89:]))[0],
    ]
    assert torch.equal(torch.cat(chunks), whole)


@pytest.mark.slow
@each_dtype
def test_a_prompt_has_the_same_bits_whole_in_chunks_and_beside_another(call, dtype):
    call(check_prefill_bits, dtype)


def check_graph(dtype):
    backbone, decoder, _ = build(dtype, config=BITS_CONFIG | WINDOW)
    cache, padding = new_cache(), (8, 2, 8, 4)
    run(backbone, decoder.for_prefill(), cache, (0, 0, random_tokens(150)))

    def inputs(row):
        token_ids, layout = lay_out_segments(cache, [Segment.block_causal(*row)])
        token_ids = nn.functional.pad(token_ids, (0, 8 - len(token_ids)))
        return token_ids.to(DEVICE), layout.padded(*padding).to(backbone.device, "auto")

    def step():
        logits = decoder.logits(decoder(decoder.embed(token_ids), layout, None, None))
        return logits, *decoder.most_likely(logits, 0)

    (token_ids, layout), row, graph = inputs((1, 0, [5])), (0, 150, random_tokens(6)), torch.cuda.CUDAGraph()
    with torch.inference_mode():
        step()
        with torch.cuda.graph(graph):
            logits, tokens, _ = step()
        new_ids, new_layout = inputs(row)
        token_ids.copy_(new_ids)
        for name, tensor in vars(layout).items():
            if isinstance(tensor, torch.Tensor):
                tensor.copy_(getattr(new_layout, name))
        graph.replay()
    (eager,) = run(backbone, decoder, cache, row)
    assert torch.equal(logits[:6], eager)
    assert torch.equal(tokens[:6], eager[:, 1:].argmax(-1) + 1)


@pytest.mark.skipif(DEVICE != "cuda", reason="CUDA graphs need a GPU.")
@each_dtype
def test_a_graph_recorded_at_one_length_gives_the_same_bits_at_another(dtype):
    check_graph(dtype)


needs_smollm2 = pytest.mark.skipif(
    not isinstance(try_to_load_from_cache(SMOL, "model.safetensors"), str), reason="SmolLM2 has not been downloaded."
)


def first_greedy_tokens_of_smollm2(count):
    from lit_dlm.backbone.decoders.gpu_layers import TritonDecoder
    from lit_dlm.backbone.model import Backbone
    from lit_dlm_kernels.decoder import matmul
    from lit_dlm_kernels.decoder.tiles import Tiles

    plain = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(SMOL).encode("The capital of France is")
    text = plain.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0].tolist()
    backbone = Backbone(plain).to(DEVICE)
    backbone.cast_weights(torch.float16)
    # With a GPU's tiles the interpreter would take minutes.
    large_tiles = mock.patch.object(matmul, "choose_tiles", return_value=Tiles(512, 256, 1, 2))
    with nullcontext() if DEVICE == "cuda" else large_tiles:
        decoder = TritonDecoder(backbone.transformer, options=OPTIONS)
    # Each token is right given the right ones before it, so one pass serves for all.
    ours = run(backbone, decoder, new_cache(), (0, 0, text[:-1]))[0].argmax(-1).tolist()
    return ours[len(prompt) - 1 :], text[len(prompt) :]


@pytest.mark.slow
@needs_smollm2
def test_the_first_greedy_tokens_of_smollm2_are_those_of_transformers(call):
    ours, theirs = call(first_greedy_tokens_of_smollm2, 8)
    assert ours == theirs


@pytest.mark.slow
@needs_smollm2
@pytest.mark.skipif(not (SHARED_DATA / "gsm8k_test.jsonl").exists(), reason="GSM8K is not here.")
@torch.no_grad()
def test_8_bit_weights_change_the_predictions_of_smollm2_little():
    """In transformers' fp32 model, with the rounding to which the tests above hold the kernels."""
    plain = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    rows, tokenizer = read_rows(SHARED_DATA / "gsm8k_test.jsonl")[:8], AutoTokenizer.from_pretrained(SMOL)
    texts = [torch.tensor([tokenizer.encode(f"{row['question']}\n{row['answer']}")]) for row in rows]
    exact = [plain(text).logits[0].log_softmax(-1) for text in texts]
    round_linear_layers(plain)
    divergences, agreements = [], []
    for text, before in zip(texts, exact, strict=True):
        after = plain(text).logits[0].log_softmax(-1)
        divergences.append((before.exp() * (before - after)).sum(-1))
        agreements.append(before.argmax(-1) == after.argmax(-1))
    kl, agreement = torch.cat(divergences), torch.cat(agreements).float().mean()
    print(f"{len(kl)} tokens: KL {kl.mean():.4f} nats on average, {kl.max():.3f} at most, same argmax {agreement:.1%}")
    assert 0 < kl.mean() < 0.02


def check_weights_are_shared():
    from lit_dlm.backbone.decoders.gpu_layers import TritonDecoder

    backbone, _, _ = build(DTYPES[0], lora=LoRA(rank=2))
    version, addresses = backbone.weights_version(), {weight.data_ptr() for weight in backbone.parameters()}
    decoder = TritonDecoder(backbone.transformer)
    layer = decoder.layers[0]
    for projection in (layer.qkv, layer.out, layer.gate_up, layer.down):
        held = *projection.matrices.weights, *projection.adapters.downs, *projection.adapters.ups
        assert {weight.data_ptr() for weight in held} <= addresses
    assert decoder.head.weight(0).data_ptr() in addresses
    assert backbone.weights_version() == version


def test_the_decoder_reads_the_weights_where_they_lie(call):
    call(check_weights_are_shared)


def check_speed_up(dtype):
    from lit_dlm.backbone.decoders import gpu_networks

    decoder = build(dtype)[1]
    network = nn.Sequential(nn.Sequential(nn.Linear(520, 70), nn.ReLU()), nn.Linear(70, 9)).to(DEVICE)
    before, kinds = copy.deepcopy(network), [type(module) for module in network.modules()]
    x = torch.randn(2, 3, 520, device=DEVICE)
    x[0, 1] *= 1e7  # beyond fp16
    with mock.patch.object(gpu_networks, "SMALLEST_COPIED", 1000), torch.inference_mode():
        faster = decoder.speed_up(network)
        out = faster(x)
        assert faster(x[:0]).shape == (0, 3, 9)
        assert_near(out, before(x).cpu(), dtype)
        assert out.dtype == torch.float32
        assert not torch.equal(out, before(x))
        assert torch.equal(network(x), before(x))
    assert [type(module) for module in network.modules()] == kinds
    assert all(ours is theirs for ours, theirs in zip(faster.parameters(), network.parameters(), strict=True))


@each_dtype
def test_a_sped_up_network_shares_its_parameters_takes_huge_inputs_and_leaves_the_original(call, dtype):
    call(check_speed_up, dtype)


def _shifted_ranges(call):
    return lambda self, q, keys, values, ranges, scale: call(self, q, keys, values, (ranges - 1).clamp(min=0), scale)


def first_use(dtype, fault=None, int8=False, **case):
    """Whether `gpu_decoder` gives a decoder, and its warnings."""
    from lit_dlm_kernels.decoder import attention, projection

    backbone, _, _ = build(dtype, **case)
    paged, project = attention.PagedAttention, projection.Projection
    faults = {
        None: nullcontext(),
        "compiler": mock.patch.object(projection, "multiply", side_effect=RuntimeError("ptxas failed")),
        "attention": mock.patch.object(paged, "__call__", _shifted_ranges(paged.__call__)),
        "prefill": mock.patch.object(project, "weight", lambda self, index: self.matrices.weights[index].flip(0)),
    }
    state, version = torch.get_rng_state(), backbone.weights_version()
    with (
        faults[fault],
        mock.patch.object(gpu, "runs_triton", return_value=True),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", RuntimeWarning)
        settings = {"lora_scale": backbone.lora_scale, "int8": int8, "backend": "auto", "options": OPTIONS}
        decoder = gpu.gpu_decoder(backbone.transformer, **settings)
    assert torch.equal(torch.get_rng_state(), state)
    assert backbone.weights_version() == version
    return decoder is not None, [str(warning.message) for warning in caught if "Triton" in str(warning.message)]


@each_dtype
@pytest.mark.parametrize(
    "case",
    [
        {"config": {"num_hidden_layers": 36}},
        pytest.param({"config": {"initializer_range": 0.02}}, marks=pytest.mark.slow),
        pytest.param({"int8": True, "lora": LoRA(rank=2), "activation_checkpointing": True}, marks=pytest.mark.slow),
        pytest.param(CASES["ministral3, past its first length"], marks=pytest.mark.slow),
    ],
)
def test_a_correct_decoder_passes_its_check_and_leaves_the_random_state_alone(call, dtype, case):
    assert call(first_use, dtype, **case) == (True, [])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("compiler", "ptxas failed"),
        pytest.param("attention", "first layer's output is off", marks=pytest.mark.slow),
        pytest.param("prefill", "first layer's output is off", marks=pytest.mark.slow),
    ],
)
def test_a_broken_kernel_falls_back_with_one_warning_that_names_the_cause(call, fault, cause):
    serves, (warning,) = call(first_use, DTYPES[0], fault)
    assert not serves
    assert cause in warning


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("dtype", "config", "backend"),
    [
        (torch.float32, {}, "auto"),
        (torch.float16, {}, "torch"),
        (torch.float16, {"hidden_act": "gelu"}, "auto"),
        (torch.float16, DYNAMIC, "auto"),
        (torch.float16, {"head_dim": 256}, "auto"),
    ],
)
def test_what_the_kernels_do_not_compute_is_left_to_other_decoders_in_silence(monkeypatch, dtype, config, backend):
    backbone = tiny(Autoregressive, "llama", config).backbone
    backbone.cast_weights(dtype)
    monkeypatch.setattr(gpu, "runs_triton", lambda device: True)
    assert gpu.gpu_decoder(backbone.transformer, lora_scale=1, int8=False, backend=backend) is None
