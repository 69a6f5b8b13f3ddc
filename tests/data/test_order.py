from fractions import Fraction

import numpy as np
import pytest
import torch

from lit_dlm.data.batching import order
from lit_dlm.data.batching.mixture import Mixture
from lit_dlm.data.batching.order import Order
from lit_dlm.seeds import seeded_generator


def test_one_small_source_follows_torchs_permutation_of_each_epoch():
    expected = [torch.randperm(10, generator=seeded_generator(7, "order", epoch)) for epoch in range(3)]
    mixture = Mixture([Fraction(1)], [10], [123], seed=7)
    assert np.concatenate([mixture.step(step, 6) for step in range(5)]).tolist() == torch.cat(expected).tolist()


@pytest.mark.parametrize("count", [2, 3, 16, 17, 1000, 4097])
def test_an_unlisted_order_has_every_example_once_in_each_epoch(count, monkeypatch):
    monkeypatch.setattr(order, "LISTED_UP_TO", 1)
    epochs = Order(count, 0).between(0, 2 * count).reshape(2, count).tolist()
    assert [sorted(epoch) for epoch in epochs] == [list(range(count))] * 2
    assert count < 16 or epochs[0] != epochs[1] != Order(count, 1).between(count, 2 * count).tolist()


def test_the_order_of_a_huge_source_is_spread_evenly_and_can_be_entered_anywhere():
    count, drawn, start = 10**11, 20_000, 7 * 10**10
    places = Order(count, 0).between(start, start + drawn)
    assert len(set(places.tolist())) == drawn
    assert places[-5:].tolist() == Order(count, 0).between(start + drawn - 5, start + drawn).tolist()
    # Pairs of neighbours in 10 × 10 cells. χ² with 99 degrees of freedom exceeds 149 once in a thousand.
    cells = np.bincount((places * 10 // count).reshape(-1, 2) @ [10, 1], minlength=100)
    assert ((cells - 100) ** 2 / 100).sum() < 149


def test_a_mixture_draws_each_source_in_turn_without_repeats_and_at_its_rate():
    # Examples of 1, 2 and 4 tokens, for a half, a third and a sixth of the tokens: 12 : 4 : 1 examples.
    shares = [Fraction(1, 2), Fraction(1, 3), Fraction(1, 6)]
    mixture = Mixture(shares, [120, 40, 10], [120, 80, 40], seed=0)
    steps = [mixture.step(step, 17) for step in range(10)]
    assert sorted(np.concatenate(steps).tolist()) == list(range(170))
    assert all(np.bincount(np.digitize(step, [120, 160])).tolist() == [12, 4, 1] for step in steps)
    assert len({int(step.argmax()) for step in steps}) > 1
    assert sorted(int(mixture.step(step, 1)[0]) for step in range(170)) == list(range(170))
