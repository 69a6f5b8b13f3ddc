"""examples/two_ahead.py gets from the public names what the built-in steppers get."""

from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from scipy.stats import chisquare

from examples.two_ahead import TwoAhead, TwoAheadStepper
from lit_dlm import Sampler
from lit_dlm.backbone.decoders import Decoder
from lit_dlm.engine.stepping import graphs
from tests.methods.dlite.drafters import greedy
from tests.tiny import random_tokens, sequence_law, stock, tiny

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS = [random_tokens(length) for length in (1, 9, 70)]


def example(**settings):
    """Its two most likely tokens are always among four, so an untrained head's guesses are sometimes right."""
    model = tiny(TwoAhead, config={"tie_word_embeddings": False}, **settings)
    with torch.no_grad():
        head = model.backbone.transformer.lm_head.weight
        head[2:4], head[4:] = -head[:2], 0
    return model


def recordable(model):
    if DEVICE == "cpu":
        model.backbone.attention_backend = "reference"  # the other takes shortcuts on the CPU, by reading the spans
    return model.to(DEVICE)


def test_a_second_call_replays_the_first_ones_graphs_and_both_give_the_greedy_tokens(recordings, monkeypatch):
    model, replays, replay = example(), [], graphs.Graph.__call__
    expected = [greedy(stock(model), prompt, 12) for prompt in PROMPTS]
    monkeypatch.setattr(graphs.Graph, "__call__", lambda *args: replays.append(1) or replay(*args))
    recordable(model)
    counts = []
    for _ in range(2):
        replays.clear()
        results = model.generate(PROMPTS, max_new_tokens=12)
        assert [result.token_ids for result in results] == expected
        assert len(replays) == max(result.stats.forwards for result in results)
        counts.append(len(recordings))
    assert 1 <= counts[0] == counts[1] < len(replays)
    assert 1 < sum(result.stats.tpf for result in results) / 3 < 2  # some guesses were accepted, and some not
    assert results[2].stats.reused_tokens == 69


@dataclass(frozen=True)
class OwnSampler(Sampler):
    patience: int = 1


@pytest.mark.parametrize("has_signature", [False, True])
def test_with_a_sampler_of_its_own_a_stepper_lasts_only_by_its_signature(has_signature, recordings, monkeypatch):
    if has_signature:
        monkeypatch.setattr(TwoAheadStepper, "signature", lambda self: (type(self), self.sampler))
    model = recordable(example(sampler=OwnSampler(max_new_tokens=3)))
    for _ in range(2):
        model.generate(PROMPTS[:1])
    assert len(recordings) == (1 if has_signature else 2)


def test_it_decodes_through_the_fused_decoder_without_a_layer_of_transformers():
    model, calls = example(), []
    expected = [greedy(stock(model), prompt, 12) for prompt in PROMPTS]
    model.backbone.transformer.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    assert [result.token_ids for result in model.generate(PROMPTS, max_new_tokens=12)] == expected
    assert type(model.engine().stepper.decoder) is not Decoder
    assert not calls


def test_its_samples_have_the_backbones_distribution():
    model, settings = example(), {"temperature": 3.0, "top_k": 2}
    law = sequence_law(stock(model), PROMPTS[1], 3, **settings)
    results = model.generate([PROMPTS[1]] * 400, max_new_tokens=3, batch_size=400, seed=0, **settings)
    seen = Counter(tuple(result.token_ids) for result in results)
    assert seen.keys() <= law.keys()
    assert chisquare([seen[tokens] for tokens in law], [400 * p for p in law.values()]).pvalue > 0.001
    assert any(result.stats.tpf > 1 for result in results)


def test_a_launch_without_a_tensor_of_rows_says_what_it_needs(recordings):
    stepper = recordable(example()).engine().stepper
    with pytest.raises(TypeError, match="one entry for each row"):
        stepper.launch(stepper.prefill_length, 1)
