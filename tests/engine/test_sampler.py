import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lit_dlm import Sampler, UserError


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.7, 0, 1.0), (1.3, 5, 1.0), (1.0, 0, 0.6), (0.8, 9, 0.8)]
)
def test_the_distribution_is_that_of_transformers(temperature, top_k, top_p):
    logits = expected = 2 * torch.randn(50, 20)
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 20), TopPLogitsWarper(top_p)):
        expected = warper(None, expected)
    ours = Sampler(temperature=temperature, top_k=top_k, top_p=top_p).probabilities(logits)
    torch.testing.assert_close(ours, expected.softmax(-1))


def test_samples_follow_the_distribution_and_never_an_excluded_token():
    logits = torch.tensor([0.02, 0.5, 0.03, 0.3, 0.15]).log().expand(4000, 5)
    tokens = Sampler(temperature=1, top_k=3).choose(logits, torch.rand(4000))
    counts = tokens.bincount(minlength=5)
    assert counts[0] == counts[2] == 0
    assert chisquare(counts[[1, 3, 4]], [4000 * p / 0.95 for p in (0.5, 0.3, 0.15)]).pvalue > 0.01


@pytest.mark.parametrize(
    "setting", [{"max_new_tokens": 0}, {"temperature": -1}, {"top_k": -1}, {"top_p": 0}, {"stop_strings": [""]}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        Sampler(**setting)


def test_a_vanishing_temperature_is_greedy():
    logits = 30 * torch.randn(20, 9)
    assert torch.equal(Sampler(temperature=1e-50).choose(logits, torch.rand(20)), logits.argmax(-1))
