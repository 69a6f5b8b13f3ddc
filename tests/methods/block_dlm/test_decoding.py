"""Block decoding against a plain loop with no cache and no batch, on stock transformers."""

import pytest
import torch

from lit_dlm import BlockDLM
from lit_dlm.backbone.kv.cache import KVCache
from lit_dlm.backbone.kv.pages import PAGE, PagePool
from lit_dlm.engine.scheduling import groups
from lit_dlm.methods.block_dlm import Bidirectional, FixedCountSampler, ThresholdSampler
from tests.tiny import masked_logits, random_tokens, stock, tiny

PROMPTS = [random_tokens(length) for length in (3, 8, 13)]


def model_of(block_size=4, config=None, **settings):
    return tiny(BlockDLM, config=config, block_size=block_size, **settings)


def uncached(model, prompt, sampler):
    """The greedy answer and its number of steps."""
    plain, size, text, steps = stock(model), sampler.block_size or model.block_size, list(prompt), 0
    canvas = getattr(model.attention, "canvas", None)
    origin = len(prompt) if sampler.blocks_from_prompt_end or sampler.whole_prompt or canvas else 0
    while True:
        final = text[len(prompt) : text.index(None) if None in text else None][: sampler.max_new_tokens]
        if model.tokenizer.eos_token_id in final:
            return final[: final.index(model.tokenizer.eos_token_id) + 1], steps
        if len(final) == sampler.max_new_tokens:
            return final, steps
        if None not in text and canvas:
            canvas_end = len(text) + canvas - (len(text) - origin) % canvas
            text += [None] * min(size, canvas_end - len(text))
        elif None not in text:
            text += [None] * (size - (len(text) - origin) % size)
        ids = text + [None] * (canvas_end - len(text) if canvas else 0)
        block = torch.tensor([p // size if p < origin else 99 + (p - origin) // size for p in range(len(ids))])
        block[: origin if sampler.whole_prompt else 0] = 0
        visible = (block[:, None] >= block) | bool(canvas)
        logits = masked_logits(plain, [model.mask_token_id if t is None else t for t in ids], visible)
        logits[:, model.mask_token_id] = -torch.inf
        confidence, best = logits.softmax(-1).roll(int(model.token_shift), 0).max(-1)
        masks = sorted((p for p, token in enumerate(text) if token is None), key=lambda p: -confidence[p])
        count = getattr(sampler, "tokens_per_step", None) or sum(confidence[p] >= sampler.threshold for p in masks)
        for position in masks[: max(1, count)]:
            text[position] = int(best[position])
        steps += 1


def answers(results):
    return [(result.token_ids, result.stats.forwards) for result in results]


@pytest.fixture
def garbage_in_cache(monkeypatch):
    """Every page that a row is given is full of another row's keys."""
    take = PagePool.take

    def take_garbage(pool, clear=False):
        page = take(pool)
        for whole in pool._tensors():
            whole[:, page * PAGE : (page + 1) * PAGE].normal_(std=1e8)
        return page

    monkeypatch.setattr(PagePool, "take", take_garbage)


CASES = {
    "threshold": ({}, ThresholdSampler(threshold=0.12)),
    "two per step": ({}, FixedCountSampler(tokens_per_step=2)),
    "shift": ({"token_shift": True}, ThresholdSampler(threshold=0.12)),
    "another block size": ({}, FixedCountSampler(tokens_per_step=2, block_size=5)),
    "from the prompt's end": ({}, ThresholdSampler(threshold=0.12, blocks_from_prompt_end=True)),
    "shift, from the prompt's end": ({"token_shift": True}, ThresholdSampler(blocks_from_prompt_end=True)),
    "whole prompt": ({}, ThresholdSampler(threshold=0.12, whole_prompt=True)),
    "shift, whole prompt": ({"token_shift": True}, FixedCountSampler(whole_prompt=True)),
    "bidirectional": ({"attention": Bidirectional(canvas=16)}, ThresholdSampler(threshold=0.12)),
    "bidirectional, shift": ({"attention": Bidirectional(canvas=6), "token_shift": True}, FixedCountSampler()),
    "a pad id that is in the prompt": ({"config": {"pad_token_id": PROMPTS[1][2]}}, ThresholdSampler(threshold=0.12)),
}


@pytest.mark.usefixtures("garbage_in_cache")
@pytest.mark.parametrize(("settings", "sampler"), CASES.values(), ids=CASES)
def test_batched_equals_alone_equals_uncached(settings, sampler, monkeypatch):
    monkeypatch.setattr(groups, "PREFILL_CHUNK", 7)
    model = model_of(**settings, sampler=type(sampler)(**{**vars(sampler), "max_new_tokens": 11}))
    expected = [uncached(model, prompt, model.sampler) for prompt in PROMPTS]
    for batch_size in (1, 2, 3):
        assert answers(model.generate(PROMPTS, batch_size=batch_size)) == expected


@pytest.mark.usefixtures("garbage_in_cache")
def test_with_sampling_batched_equals_alone_equals_uncached_whatever_the_pad_id():
    model = model_of(sampler=ThresholdSampler(threshold=0.1, temperature=0.9, top_p=0.9, seed=3, max_new_tokens=11))
    batched = answers(model.generate(PROMPTS))
    for pad in (PROMPTS[0][1], model.tokenizer.eos_token_id, model.mask_token_id):
        model.tokenizer.pad_token_id = model.backbone.transformer.config.pad_token_id = pad
        assert answers(model.generate(PROMPTS)) == batched
    assert batched == [answers(model.generate([prompt]))[0] for prompt in PROMPTS]
    assert batched != answers(model.generate(PROMPTS, temperature=0))

    stepper = model.stepper(model.sampler)
    cached_step = stepper.step

    def step_from_an_empty_cache(_, rows):
        fresh = KVCache(3, 40)
        for row in rows:
            row.cached, start = 0, stepper._open_block(row).start
            if start:
                stepper.prefill(fresh, [row], [start])
        cached_step(fresh, rows)

    stepper.step, model.stepper = step_from_an_empty_cache, lambda _: stepper
    model.free_engine()
    assert answers(model.generate(PROMPTS)) == batched


@pytest.mark.parametrize("from_prompt_end", [False, True])
@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("first_answer", [2, 7, 9])
def test_a_second_turn_on_a_reused_cache_equals_a_fresh_prefill(first_answer, shift, from_prompt_end):
    sampler = ThresholdSampler(threshold=0.12, max_new_tokens=first_answer, blocks_from_prompt_end=from_prompt_end)
    model = model_of(token_shift=shift, sampler=sampler)
    session, first = model.session(), random_tokens(9)
    second = first + session.generate(first).token_ids + random_tokens(5)
    result = session.generate(second)
    assert answers([result]) == [uncached(model, second, sampler)]
    assert result.stats.reused_tokens == (8 if from_prompt_end else (9 + first_answer - 1) // 4 * 4)


def test_a_whole_prompt_takes_one_pass_and_neither_gives_keys_to_another_request_nor_takes_any(monkeypatch):
    monkeypatch.setattr(groups, "PREFILL_CHUNK", 8)
    model = model_of(sampler=ThresholdSampler(threshold=0.12, max_new_tokens=5, whole_prompt=True))
    session, first = model.session(), random_tokens(2 * PAGE)
    in_blocks = ThresholdSampler(threshold=0.12, max_new_tokens=5, blocks_from_prompt_end=True)
    model.generate([first], sampler=in_blocks)
    second = first + session.generate(first).token_ids + random_tokens(5)
    prompts = [second, first, first[:-4], second]
    results = [session.generate(second), *model.generate(prompts)]
    assert answers(results) == [uncached(model, prompt, model.sampler) for prompt in [second, *prompts]]
    assert {(one.stats.reused_tokens, one.stats.passes["prefill"]) for one in results} == {(0, 1)}
    assert answers(model.generate([second], sampler=in_blocks)) == [uncached(model, second, in_blocks)]


def scripted(model, *steps):
    """Each step gives a (token, probability) for every mask, in order."""
    remaining, size = iter(steps), model.backbone.vocab_size

    def logits(hidden):
        step = next(remaining)
        assert len(step) == len(hidden)
        return torch.stack(
            [torch.full((size,), (1 - p) / size).index_fill(0, torch.tensor(t), p) for t, p in step]
        ).log()

    model.backbone.logits = logits
    return model


def test_a_second_turn_is_fresh_after_an_eos_inside_a_block_with_tokens_to_its_right():
    model, sure = model_of(sampler=ThresholdSampler(threshold=0.12, max_new_tokens=9)), 0.99
    E, session, first = model.tokenizer.eos_token_id, model.session(), random_tokens(5)
    scripted(model, [(5, sure), (6, sure), (7, sure)], [(8, sure), (E, sure), (9, sure), (10, sure)])
    assert session.generate(first).token_ids == [5, 6, 7, 8, E]
    del model.backbone.logits
    second = [*first, 5, 6, 7, 8, E, *random_tokens(4)]
    result = session.generate(second)
    assert (answers([result]), result.stats.reused_tokens) == ([uncached(model, second, model.sampler)], 8)


@pytest.mark.parametrize("mask_logit", [0.0, 50.0])
def test_with_flat_logits_or_the_mask_as_argmax_a_block_ends_in_b_steps(mask_logit):
    model = model_of()
    flat = torch.zeros(model.backbone.vocab_size).index_fill(0, torch.tensor(model.mask_token_id), mask_logit)
    model.backbone.logits = lambda hidden: flat.repeat(len(hidden), 1)
    for temperature in (0, 1):
        [result] = model.generate([random_tokens(4)], threshold=0.99, max_new_tokens=4, temperature=temperature, seed=0)
        assert (len(result.token_ids), result.stats.forwards) == (4, 4)
        assert model.mask_token_id not in result.token_ids


def test_confidence_is_the_probability_before_top_k():
    model = scripted(model_of(2), [(5, 0.6), (6, 0.5)], [(7, 0.5)])
    [result] = model.generate([[1, 2]], temperature=1, top_k=1, max_new_tokens=2)
    assert answers([result]) == [([5, 7], 2)]


def test_an_eos_ends_a_row_only_when_no_mask_is_left_of_it_while_another_goes_on():
    model = model_of()
    E, sure, unsure = model.tokenizer.eos_token_id, 0.99, 0.5
    scripted(
        model,
        [(9, unsure), (E, sure), (9, unsure), (20, sure), (21, sure)],
        [(10, 0.6), (9, unsure), (22, sure), (23, sure), (24, sure), (25, sure)],
        [(26, sure), (E, sure), (27, sure), (9, unsure)],
    )
    short, long = model.generate([[1], [1, 2]])
    assert answers([short, long]) == [([10, E], 2), ([20, 21, 22, 23, 24, 25, 26, E], 3)]
    assert short.finish_reason == long.finish_reason == "stop"


def test_max_new_tokens_of_five_at_blocks_of_three_gives_five():
    results = model_of(3).generate(PROMPTS, max_new_tokens=5, threshold=0)
    assert [(len(result.token_ids), result.finish_reason) for result in results] == [(5, "length")] * 3


def test_four_tokens_after_a_prompt_of_100_count_four_and_the_commit_costs_no_pass():
    model, widths = model_of(3), []
    E = model.tokenizer.eos_token_id
    scripted(model, [(5, 0.99), (6, 0.99)], [(7, 0.99), (E, 0.5), (E, 0.99)], [(E, 0.99)])
    model.backbone.register_forward_pre_hook(lambda _, args: widths.append(len(args[0])))
    stats = model.generate([random_tokens(100)])[0].stats
    assert widths == [99, 3, 6, 3]
    assert (stats.new_tokens, stats.passes, stats.tpf) == (4, {"prefill": 1, "decode": 3}, 4 / 3)


def test_a_block_that_crosses_the_end_of_the_context_ends_the_row_there():
    [result] = model_of(config={"max_position_embeddings": 14}).generate([random_tokens(11)])
    assert (len(result.token_ids), result.finish_reason) == (3, "length")
