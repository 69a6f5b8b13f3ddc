"""Decoding steps and training's layers compile as whole graphs, give what they gave before, and serve all lengths."""

import pytest
import torch
from torch.testing import assert_close

from lit_dlm import Sampler
from lit_dlm.methods.block_dlm import CausalPrefix
from lit_dlm.methods.dlite import Distillation
from tests.methods.dlite.drafters import DSPARK, SLIDING, drafter_for
from tests.methods.every_method import DECODERS, EXAMPLE, METHODS, ONE_LAYER, decoder
from tests.tiny import chat, documents, random_tokens, whole_batch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def graphs():
    """The graphs compiled so far. They run as traced, without the C++ compiler's minutes."""
    seen = []

    def backend(graph, inputs):
        seen.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        yield seen


def quick(names, *quick_ones):
    return [pytest.param(name, marks=() if name in quick_ones else pytest.mark.slow) for name in names]


def assert_compiled_decoding_is_plain_decoding(model, lengths, max_new_tokens):
    prompts = [random_tokens(length) for length in lengths]
    expected, found = (
        model.generate(
            prompts, compile=compile, cuda_graphs=compile, seed=0, max_new_tokens=max_new_tokens, batch_size=2
        )
        for compile in (False, True)
    )
    assert [(x.token_ids, x.stats.passes) for x in found] == [(x.token_ids, x.stats.passes) for x in expected]


def assert_compiled_training_is_plain_training(model, lengths):
    batch = whole_batch(documents(*(chat(random_tokens(n // 3), random_tokens(n)) for n in lengths)))
    weights, results = [weight for weight in model.parameters() if weight.requires_grad], []
    for model.torch_compile in (False, True):
        terms = model(batch)
        results.append((terms, torch.autograd.grad(terms["loss"], weights, materialize_grads=True)))
    assert_close(*results, atol=2e-4, rtol=2e-3)


@pytest.mark.parametrize("name", quick(DECODERS, "block_dlm"))
def test_a_decoding_step(name, graphs, tmp_path):
    model = decoder(name, tmp_path, ONE_LAYER).to(DEVICE)
    assert_compiled_decoding_is_plain_decoding(model, (5, 8, 30), 14)
    compiled = len(graphs)
    assert_compiled_decoding_is_plain_decoding(model, (41, 6, 19, 72), 23)
    assert 1 <= compiled == len(graphs)


def assert_all_lengths_share_their_graphs(model, graphs):
    """The second batch shows which sizes vary."""
    for lengths in ((9, 14, 7), (30, 11)):
        assert_compiled_training_is_plain_training(model.to(DEVICE), lengths)
    compiled = len(graphs)
    assert_compiled_training_is_plain_training(model, (6, 8, 50, 21))
    assert 1 <= compiled == len(graphs)


@pytest.mark.parametrize("name", quick(METHODS | EXAMPLE, "block_dlm"))
def test_a_training_step(name, graphs, tmp_path):
    settings = {"self_conditioning": 0.9} if name == "sigma" else {}
    assert_all_lengths_share_their_graphs((METHODS | EXAMPLE)[name](tmp_path, ONE_LAYER, **settings), graphs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"activation_checkpointing": "selective"},
        {"attention": CausalPrefix(), "draft_rank": 2, "sampler": Sampler()},
    ],
    ids=["plain", "selective", "draft adapters"],
)
def test_more_layers_compile_no_more_graphs(settings, graphs, tmp_path):
    counts = []
    for depth in (3, 6):
        model = METHODS["block_dlm"](tmp_path, {"num_hidden_layers": depth}, **settings)
        assert_compiled_training_is_plain_training(model.to(DEVICE), (9, 14, 7))
        counts.append(len(graphs))
        graphs.clear()
        torch.compiler.reset()
    assert counts[0] == counts[1]


@pytest.mark.slow
def test_sigma_with_no_block_to_self_condition(graphs, tmp_path):
    model = METHODS["sigma"](tmp_path, ONE_LAYER, self_conditioning=1e-9).to(DEVICE)
    assert_compiled_training_is_plain_training(model, (9, 14))


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["teacher", "warm_up", "stable"])
def test_each_stage_of_a_drafter(stage, graphs, tmp_path, monkeypatch):
    model = METHODS["dlite"](tmp_path, ONE_LAYER, recipe=Distillation(teacher_window=5), draft_length=2)
    model.teacher = model._network(5)
    monkeypatch.setattr(type(model), "stage", stage)
    assert_all_lengths_share_their_graphs(model, graphs)


@pytest.mark.slow
def test_dspark_with_a_sliding_layer(graphs, tmp_path):
    model = drafter_for(tmp_path, **{**DSPARK, "layer_config": SLIDING}, draft_length=2)[0].to(DEVICE)
    assert_all_lengths_share_their_graphs(model, graphs)
    assert_compiled_decoding_is_plain_decoding(model.eval(), (5, 8, 30), 14)


@pytest.mark.slow
def test_inductor_with_activation_checkpointing_and_a_sliding_window(tmp_path):
    torch.compiler.reset()
    config = {"use_sliding_window": True, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    model = METHODS["block_dlm"](tmp_path, config, activation_checkpointing="selective").to(DEVICE)
    for lengths in ((9, 14, 7), (8, 20)):
        assert_compiled_training_is_plain_training(model, lengths)
    assert_compiled_decoding_is_plain_decoding(model, (5, 8, 30), 14)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_compiled_training_is_plain_training(model, (30, 11))
        assert_compiled_decoding_is_plain_decoding(model, (41, 6), 9)
