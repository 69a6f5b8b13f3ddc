import torch
from torch.testing import assert_close
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lit_dlm import Sampler
from lit_dlm.engine.stepping.choosing import chooser_for


def test_each_row_gets_the_distribution_that_transformers_gives_for_its_settings():
    settings = [(0.7, 0, 1.0), (1.3, 5, 1.0), (1.0, 0, 0.6), (0.5, 7, 0.8), (2.0, 999, 1.0)]
    logits = 2 * torch.randn(len(settings), 3, 40)
    chooser = chooser_for([Sampler(temperature=t, top_k=k, top_p=p) for t, k, p in settings], as_tensors=True)
    found = chooser.probabilities(logits.flatten(0, 1)).view_as(logits)
    for own, ours, (temperature, top_k, top_p) in zip(logits, found, settings, strict=True):
        for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 40), TopPLogitsWarper(top_p)):
            own = warper(None, own)
        assert_close(ours, own.softmax(-1))


def test_a_greedy_row_among_sampling_ones_takes_the_first_of_equal_peaks():
    chooser = chooser_for([Sampler(), Sampler(temperature=1, top_p=0.5)], as_tensors=False)
    assert chooser.choose(torch.tensor([[0.0, 3, 3, 1], [9, 0, 0, 0]]), torch.zeros(2)).tolist() == [1, 0]
