"""Every way of decoding on a GPU, with graphs and without, against the CPU."""

import copy

import pytest
import torch

from tests.methods.every_method import DECODERS, decoder
from tests.tiny import random_tokens

PROMPTS = [random_tokens(length) for length in (5, 70, 8, 1, 130, 12, 33, 64)]
pytestmark = pytest.mark.filterwarnings("error:.*failed its check")


def tokens(model, **settings):
    return [result.token_ids for result in model.generate(PROMPTS, seed=0, **settings)]


@pytest.mark.parametrize("name", DECODERS)
def test_fp32_gives_the_cpus_tokens(name, device, tmp_path, caplog):
    model, settings = decoder(name, tmp_path), {"max_new_tokens": 12, "batch_size": 3}
    expected = tokens(model, **settings)
    model = copy.deepcopy(model).to(device)
    assert [tokens(model, cuda_graphs=wanted, **settings) for wanted in (False, True)] == [expected] * 2
    assert "without CUDA graphs" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", DECODERS)
def test_the_fused_decoder_begins_most_answers_as_the_cpu_does_and_graphs_change_nothing(
    name, dtype, device, tmp_path, caplog
):
    model, settings = decoder(name, tmp_path), {"max_new_tokens": 9, "batch_size": 1, "temperature": 0.0}
    for precision in (dtype, torch.float32):
        model.backbone.cast_weights(precision)
    expected = tokens(model, **settings)
    model = copy.deepcopy(model).to(device)
    model.backbone.cast_weights(dtype)
    assert device == "cpu" or model.backbone.decoder().reads_pages_in_place
    found = tokens(model, cuda_graphs=False, **settings)
    assert tokens(model, **settings) == found
    # Rounding may flip a near tie, and all after it. A fault leaves 1 token in 300.
    length = 2 if dtype == torch.float16 else 1
    assert sum(ours[:length] == theirs[:length] for ours, theirs in zip(found, expected, strict=True)) >= 4
    assert "without CUDA graphs" not in caplog.text
