import math
from collections import Counter
from itertools import combinations, permutations

import pytest
import torch
from scipy.stats import chisquare

from lit_dlm.methods.block_dlm import RightmostMasking, TiltedMasking, UniformMasking
from lit_dlm.methods.block_dlm.blocks import MaskedBlocks
from lit_dlm.methods.block_dlm.masking import bound_masks, gumbel_noise, training_masks
from lit_dlm.methods.shared.blocks import Answers
from lit_dlm.methods.shared.noise import stratified_uniform


def blocks_of(count, size, answer_start=0):
    zero = torch.zeros(count, dtype=torch.int64)
    return MaskedBlocks.after_clean_prefix(
        Answers(torch.arange(count), zero + answer_start, zero + size, zero.bool()).blocks(size)
    )


def draw(masking, count, size, t, answer_start=0):
    noise = gumbel_noise((count, size), torch.Generator().manual_seed(0))
    return training_masks(masking, blocks_of(count, size, answer_start), torch.full((count,), t).double(), noise)


def sets_of(masked):
    return Counter(tuple(row.nonzero()[:, 0].tolist()) for row in masked)


def test_the_papers_example_has_eight_masks_and_a_weight_ratio_of_two():
    masking = TiltedMasking(half_life=0.25)
    masked, weight = draw(masking, 100, 16, t=0.5)
    assert (masked.sum(-1) == 8).all()
    assert (weight == 2).all()
    weights = masking.priority(torch.tensor([[0.5]]), torch.arange(16)[None] / 16, torch.zeros(1, 16)).exp()[0]
    torch.testing.assert_close(weights[8:] / weights[:8], torch.full((8,), 2.0))


@pytest.mark.parametrize(("masking", "beta"), [(TiltedMasking(0.25), math.log(2) / (0.25 * 5)), (UniformMasking(), 0)])
def test_the_masked_sets_follow_the_plackett_luce_law(masking, beta):
    weights, law = [math.exp(beta * (1 - 0.4) * i) for i in range(5)], Counter()
    for first, second in permutations(range(5), 2):
        total = sum(weights)
        law[tuple(sorted((first, second)))] += weights[first] / total * weights[second] / (total - weights[first])
    seen = sets_of(draw(masking, 10_000, 5, t=0.4).masked)
    assert chisquare([seen[key] for key in law], [10_000 * p for p in law.values()]).pvalue > 0.01


def test_rightmost_masking_takes_the_last_positions():
    assert sets_of(draw(RightmostMasking(), 10, 8, t=0.4).masked) == {(5, 6, 7): 10}


def test_in_a_block_that_is_partly_prompt_only_the_answer_counts():
    assert set(sets_of(draw(UniformMasking(), 200, 8, t=0.5, answer_start=4).masked)) == set(
        combinations(range(4, 8), 2)
    )


def test_the_bound_draws_each_count_equally_often_with_weight_n_over_k():
    generator = torch.Generator().manual_seed(0)
    masked, weight = bound_masks(
        blocks_of(300, 8, 5), stratified_uniform(300, generator), gumbel_noise((300, 8), generator)
    )
    assert masked.sum(-1).bincount().tolist() == [0, 100, 100, 100]
    torch.testing.assert_close(weight * masked.sum(-1), torch.full((300,), 3.0).double())


def test_noise_levels_are_stratified_and_shuffled():
    levels = stratified_uniform(50, torch.Generator().manual_seed(0))
    strata = (levels * 50).long().tolist()
    assert sorted(strata) == list(range(50)) != strata
