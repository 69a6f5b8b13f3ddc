"""What one request has read, any other can skip."""

import random

import pytest
import torch

from lit_dlm import Autoregressive
from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.kv.pages import PAGE, PagePool, pages_for
from lit_dlm.engine.scheduling.prefix_cache import PrefixCache
from lit_dlm.methods.block_dlm import FixedCountSampler
from tests.engine.test_engine import alone, drain
from tests.methods.dlite.drafters import greedy
from tests.methods.every_method import METHODS
from tests.released.two_ahead import TwoAhead, TwoAheadStepper
from tests.tiny import random_tokens, stock, tiny

A, B = random_tokens(100), random_tokens(100, seed=1)


def reused(results):
    return [result.stats.reused_tokens for result in results]


def test_prompts_are_found_again_in_any_order():
    model = tiny(Autoregressive)
    assert reused(model.generate([A, B], max_new_tokens=3)) == [0, 0]
    again = model.generate([B, A], max_new_tokens=3)
    assert reused(again) == [99, 99]
    assert [result.token_ids for result in again] == [greedy(stock(model), prompt, 3) for prompt in (B, A)]


def test_copies_of_one_prompt_in_one_batch_read_it_once():
    model = tiny(Autoregressive)
    results = model.generate([A] * 4, max_new_tokens=3)
    assert reused(results) == [0, 99, 99, 99]
    assert [result.token_ids for result in results] == [greedy(stock(model), A, 3)] * 4


def test_an_unrelated_call_costs_a_conversation_nothing():
    session = tiny(Autoregressive).session(max_new_tokens=5)
    answer = session.generate(A).token_ids
    session.generate(B)
    assert session.generate([*A, *answer, 7]).stats.reused_tokens == 104


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    engine, prompts = tiny(Autoregressive).engine(cache_tokens=6 * PAGE, max_new_tokens=1), [A, B, random_tokens(99)]

    def ask(index):
        number = engine.add(prompts[index])
        return drain(engine)[number].result.stats.reused_tokens

    assert [ask(index) for index in (0, 1, 0, 2, 0, 1)] == [0, 0, 99, 0, 99, 64]


def test_a_block_that_crosses_a_pages_end_is_not_taken_from_another_text(tmp_path):
    model = METHODS["block_dlm"](tmp_path, sampler=FixedCountSampler(block_size=6, max_new_tokens=12))
    other = [*A[:64], 251, *A[65:]]  # the block of 60 to 65 differs only in its second page
    results = [model.generate([prompt])[0] for prompt in (A, other, other, A)]
    assert reused(results) == [0, 60, 96, 96]
    assert [result.token_ids for result in results] == [alone(model, x).token_ids for x in (A, other, other, A)]


def test_a_row_that_rewrites_a_shared_page_gets_a_copy():
    pool, ones = PagePool(6), torch.ones(100, 1, 1)
    cache, prefixes = PagedCache(pool, slots=2), PrefixCache(pool, granularity=1)
    cache.reserve(100)
    cache.write(0, torch.zeros(100, dtype=int), torch.arange(100), ones, ones)
    prefixes.add(A, cache.pages[0])
    cache.pages[1] = prefixes.share(prefixes.match(A)[1], 80)
    assert cache.pages[1][0] == cache.pages[0][0]
    keys, _ = cache.write(0, torch.tensor([1]), torch.tensor([5]), 7 * ones[:1], ones[:1])
    assert keys.flatten(1).tolist() == [[1] * 100, [1] * 5 + [7] + [1] * 74 + [0] * 20]


def test_a_stepper_from_outside_may_keep_state_by_slot_so_it_reuses_only_what_its_slot_last_held():
    session = tiny(TwoAhead).session(max_new_tokens=2)
    assert reused([session.generate(prompt) for prompt in (A, A, A[:9] + B, A)]) == [0, 99, 9, 9]


def test_a_stepper_that_works_on_the_caches_tensors_finds_them_by_slot():
    class Moving(TwoAheadStepper):
        """Writes each row's newest key again, or spoils it if the row begins with 251."""

        def step(self, cache, rows):
            for row in rows:
                for keys, _ in cache.layers.values():
                    assert keys.shape[::2] == (cache.slots, cache.capacity)
                    keys[row.slot, :, cache.capacity - 1] = keys[row.slot, :, row.cached - 1]
                    keys[row.slot, :, row.cached - 1] = 9 if row.tokens[0] == 251 else keys[row.slot, :, -1]
            super().step(cache, rows)

    model, prompts = tiny(TwoAhead), [A, B[:70], A + B, [251, *B]]
    model.stepper = lambda sampler: Moving(model, sampler)
    results = model.generate(prompts, max_new_tokens=6, batch_size=2)
    same = [x.token_ids == greedy(stock(model), prompt, 6) for x, prompt in zip(results, prompts, strict=True)]
    assert (same, reused(results)[2]) == ([True, True, True, False], 100)


@pytest.mark.slow_if(lambda granularity, size: size == 1000 and granularity != 5)
@pytest.mark.parametrize("granularity", [1, 5, 16, 100])
@pytest.mark.parametrize("size", [8, 1000])
def test_a_match_has_the_right_keys_and_without_eviction_is_the_longest(granularity, size):
    """A key is modelled by all the tokens that it depends on."""
    rng, pool, keys, texts = random.Random(0), PagePool(size), {}, [[]]
    prefixes = PrefixCache(pool, granularity)
    pool.copy = lambda source, count: (page := pool.take(), keys.update({page: dict(keys[source])}))[0]

    def key(text, at):
        return tuple(text[: (at // granularity + 1) * granularity])

    for _ in range(150):
        text = (rng.choice(texts)[: rng.randrange(300)] + rng.choices(range(2), k=rng.randrange(1, 150)))[:300]
        text = text[: len(text) - len(text) % granularity]
        length, matched = prefixes.match(text)
        length -= length % granularity
        longest = max(n for other in texts for n in range(0, len(text) + 1, granularity) if other[:n] == text[:n])
        assert length == longest or (size == 8 and length < longest)
        pages = prefixes.share(matched, length)
        assert [keys[pages[at // PAGE]][at % PAGE] for at in range(length)] == [key(text, at) for at in range(length)]
        pages += [pool.take() for _ in range(pages_for(len(text)) - len(pages))]
        for at in range(length, len(text)):
            keys.setdefault(pages[at // PAGE], {})[at % PAGE] = key(text, at)
        prefixes.add(text, pages)
        for page in reversed(pages):
            pool.release(page)
        texts.append(text)
    assert pool.held == 0
