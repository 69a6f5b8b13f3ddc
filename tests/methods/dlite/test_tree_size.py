"""The chances of a tree's nodes, and how many of them `adaptive` verifies, on simulated rounds."""

import math
import random
from collections import Counter

import pytest

from lit_dlm.methods.dlite.decoding.prompt_match import Match, MatchIndex, MatchOdds
from lit_dlm.methods.dlite.decoding.tree_size import AdaptiveSize


@pytest.mark.parametrize("least", [1, 3])
def test_the_longest_match_is_that_of_a_plain_search(least):
    rng, index, text = random.Random(0), MatchIndex(least), []
    for _ in range(120):
        text += rng.choices([0, 0xD800, 200_000], k=rng.randint(1, 3))
        ends = range(1, len(text))
        length, end = max(
            ((n, e) for e in ends for n in range(1, e + 1) if text[e - n : e] == text[-n:]), default=(0, 0)
        )
        expected = Match((text[end:] * 5)[:5], length) if length >= least else Match([], 0)
        assert index.longest(text, 5) == expected


def test_a_match_and_the_drafter_share_each_tokens_probability():
    """The match of 2 tokens holds with 1/2 and then 3/5. Where it does not, the drafter's distribution applies."""
    drafted = {(1,): 0.6, (2,): 0.3, (1, 5): 0.3, (1, 6): 0.12, (2, 7): 0.15, (1, 5, 8): 0.15}
    scores = MatchOdds().join(Match([1, 9], 2), {path: math.log(chance) for path, chance in drafted.items()})
    expected = {(1,): 0.8, (2,): 0.15, (1, 9): 0.48, (1, 5): 0.16, (1, 6): 0.064, (2, 7): 0.075, (1, 5, 8): 0.08}
    assert {path: math.exp(score) for path, score in scores.items()} == pytest.approx(expected)


@pytest.mark.parametrize("doubt", [0.2, 9])
def test_the_odds_of_a_match_follow_the_text(doubt):
    rng, odds = random.Random(0), MatchOdds()
    for length in rng.choices(range(1, 9), k=5000):
        odds.observe(Match([1], length), [int(rng.random() < length / (length + doubt))])
    assert odds.chance(4) == pytest.approx(4 / (4 + doubt), abs=0.02)


def play(offer, seconds, draft_seconds=0.0, rounds=1200):
    """Tokens in the time of a plain step, and each round's size and use of the drafter. The machine slows down
    threefold, is noisy, and is a third slower just after a larger round."""
    rng, sizes, tokens, spent, played = random.Random(0), AdaptiveSize(31), 0, 0, [(0, False)]
    for step in range(rounds):
        match, drafted = offer(step)
        drafts = sizes.runs_drafter(match[0] if match else 0)
        chances = drafted if drafts else match
        size = sizes.choose([chances], [match] if drafts else None)
        made = 1 + sum(rng.random() < chance for chance in chances[:size])
        rest, slowness = seconds(size) * (1.33 if played[-1][0] > size else 1), 1 + 2 * step / rounds
        noise = slowness * rng.uniform(1, 1.2) * (20 if rng.random() < 0.01 else 1)
        sizes.observe([{(0,): 0.0} if drafts else {}], [[0] * made], noise * draft_seconds * drafts, noise * rest)
        tokens, spent = tokens + made, spent + seconds(size) + draft_seconds * drafts
        played.append((size, drafts))
    return tokens / spent, played[rounds // 2 :]


FALLING = [0.6 / rank for rank in range(1, 32)]
COSTS = {
    "free": lambda size: 1 + size / 1000,
    "four rows for one": lambda size: max(1, (size + 1) / 5),
    "a step": lambda size: 1 if size <= 3 else 1.25,
    "a step at once": lambda size: 2 if size else 1,
    "arithmetic": lambda size: 1 + size,
}


@pytest.mark.parametrize("name", COSTS)
def test_adaptive_comes_close_to_the_best_fixed_size(name):
    best = max((1 + sum(FALLING[:size])) / COSTS[name](size) for size in (0, 1, 2, 3, 5, 7, 11, 15, 23, 31))
    assert play(lambda _: ([], FALLING), COSTS[name])[0] > 0.92 * best


def test_a_sure_match_gets_a_large_tree_and_no_drafter_and_a_weak_one_the_reverse():
    sure = [0.95**depth for depth in range(1, 32)]
    offers = [(sure, sure), ([0.1], FALLING)]
    _, played = play(lambda step: offers[step % 2], COSTS["four rows for one"], draft_seconds=0.2)
    (small, drafts), (large, drafts_too) = (Counter(played[start::2]).most_common(1)[0][0] for start in (0, 1))
    assert (small, drafts, drafts_too) == (3, True, False)
    assert large >= 7


def test_one_sure_match_among_many_rows_does_not_widen_the_pass_for_all():
    sizes, chosen = AdaptiveSize(31), []
    for _ in range(200):
        sizes.runs_drafter(0)
        chosen.append(size := sizes.choose([[0.95] * 31, *[[0.5, 0.4, 0.01]] * 31], None))
        sizes.observe([{}] * 32, [[0] * (1 + bool(size))] * 32, 0, 1 + 0.15 * size)
    assert Counter(chosen).most_common(1)[0][0] == 2


def test_a_drafter_that_is_right_half_as_often_as_it_says_is_believed_by_half():
    sizes, drafted = AdaptiveSize(3), {(1,): math.log(0.8), (1, 2): math.log(0.4)}
    for step in range(500):
        sizes.observe([drafted], [[int(step % 5 < 2)]], 1, 1)
    assert [math.exp(score) for score in sizes.trusted(drafted).values()] == pytest.approx([0.4, 0.1], rel=0.06)
