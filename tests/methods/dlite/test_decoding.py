from collections import Counter
from itertools import cycle

import pytest
import torch
from scipy.stats import chisquare
from torch.testing import assert_close

from lit_dlm.data.batching.batch import Documents
from lit_dlm.engine.scheduling import groups
from lit_dlm.engine.session import Session
from lit_dlm.methods.dlite import DraftSampler
from lit_dlm.methods.dlite.decoding.draft_length import AdaptiveLength
from lit_dlm.methods.dlite.decoding.prompt_match import MatchIndex
from lit_dlm.methods.dlite.rounds import Examples, Rounds
from tests.methods.dlite.drafters import VARIANTS, K, drafter_for, greedy, script
from tests.tiny import random_tokens, sequence_law

PROMPTS = [random_tokens(length) for length in (3, 14, 1, 8)]


def scripted(model, texts, right):
    stepper = type(model).stepper
    model.stepper = lambda sampler: script(stepper(model, sampler), texts, cycle(right))
    return model


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_greedy_output_is_the_targets_with_any_drafter(tmp_path, settings):
    model, plain = drafter_for(tmp_path, **settings)
    expected = [greedy(plain, prompt, 14) for prompt in PROMPTS]
    for options in (
        {},
        {"adaptive": True},
        {"prompt_match": 1, "draft_length": 2},
        {"prompt_match": 1, "adaptive": True},
    ):
        assert [r.token_ids for r in model.generate(PROMPTS, max_new_tokens=14, batch_size=3, **options)] == expected


def test_a_target_with_a_sliding_window_of_6_decodes_30_tokens_under_rejections_row_by_row(tmp_path):
    model, plain = drafter_for(tmp_path, "mistral", {"sliding_window": 6})
    expected = [greedy(plain, prompt, 30) for prompt in PROMPTS[:2]]
    scripted(model, [prompt + answer for prompt, answer in zip(PROMPTS, expected, strict=False)], [K, 1])
    fast, slow = model.generate(PROMPTS[:2], max_new_tokens=30)
    assert [fast.token_ids, slow.token_ids] == expected
    # One token from the prefill, then 29 at five a round. The other row has two a round meanwhile.
    record = fast.stats.speculation["drafter"]
    assert (record.rounds, record.tokens, fast.stats.passes) == (6, 29, {"prefill": 1, "draft": 6, "verify": 6})
    assert (record.proposed, record.accepted, fast.stats.tpf) == ([6] * K, [6] * K, 30 / 7)
    assert slow.stats.speculation["drafter"].rounds == 11


@pytest.mark.parametrize("count", [1, K, K + 2])
def test_max_new_tokens_is_exact(tmp_path, count):
    model, plain = drafter_for(tmp_path)
    answer = greedy(plain, PROMPTS[0], 12)
    [result] = scripted(model, [PROMPTS[0] + answer], [K]).generate(PROMPTS[:1], max_new_tokens=count)
    assert (result.token_ids, result.finish_reason) == (answer[:count], "length")


def test_either_of_two_eos_ids_accepted_in_mid_round_ends_the_row(tmp_path):
    model, plain = drafter_for(tmp_path)
    answers = [greedy(plain, prompt, 12) for prompt in PROMPTS[:2]]
    model.backbone.transformer.generation_config.eos_token_id = [answers[0][2], answers[1][3]]
    results = scripted(model, [PROMPTS[0] + answers[0], PROMPTS[1] + answers[1]], [K]).generate(PROMPTS[:2])
    assert [(r.token_ids, r.finish_reason) for r in results] == [(answers[0][:3], "stop"), (answers[1][:4], "stop")]


@pytest.mark.parametrize(
    ("sampling", "options"),
    [
        ({"top_k": 4}, {}),
        ({"top_k": 3}, {"prompt_match": 1}),
        ({"top_k": 4}, {"vocabulary_size": 3}),
        ({"top_k": 4, "top_p": 0.8}, {"draft_length": 1}),
    ],
)
def test_samples_have_the_targets_law_with_a_bad_drafter(tmp_path, sampling, options):
    config = {"vocab_size": 4, "eos_token_id": None, "initializer_range": 0.1}
    options = dict(options)
    model, plain = drafter_for(tmp_path, config=config, vocabulary_size=options.pop("vocabulary_size", None))
    prompt, count = [0, 1, 2, 1], 1500
    results = model.generate(
        [prompt] * count, temperature=0.9, max_new_tokens=3, seed=0, batch_size=250, **sampling, **options
    )
    seen, law = (
        Counter(tuple(r.token_ids) for r in results),
        sequence_law(plain, prompt, 3, temperature=0.9, **sampling),
    )
    assert set(seen) <= set(law)
    assert chisquare([seen[key] for key in law], [count * p for p in law.values()]).pvalue > 0.01
    assert 0.05 < sum(r.stats.forwards == 2 for r in results) / count < 0.95


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_training_logits_equal_decoding_logits_after_any_round_and_a_prompt_longer_than_the_window(
    tmp_path, settings, monkeypatch
):
    monkeypatch.setattr(groups, "PREFILL_CHUNK", 4)
    model, plain = drafter_for(tmp_path, **settings)
    prompt, hidden = random_tokens(13), []
    text = prompt + greedy(plain, prompt, 24)
    hook = model.drafter.register_forward_hook(lambda _, __, output: hidden.append(output[0].clone()))
    scripted(model, [text], [0, 3, K]).generate([prompt], max_new_tokens=18)
    hook.remove()
    anchors = torch.tensor([13, 14, 18, 23, 24, 28])
    documents = Documents.from_lists([[7, 8], text], [[False] * 2, [True] * len(text)])
    with torch.no_grad():
        examples = Examples.of(documents, Rounds(anchors + 2, torch.ones(6, K)))
        trained = model._predict(model.drafter, examples, model._reader(documents))
        previous = torch.tensor(text)[anchors[:, None] + torch.arange(K)]
        decoded = trained.logits(model.drafter.head.forced(torch.stack(hidden), previous).flatten(0, 1))
    assert_close(decoded, trained.logits(trained.features), atol=2e-4, rtol=1e-3)


def test_the_sequential_head_follows_its_formula_on_its_own_drafts(tmp_path):
    model, hidden, seen = drafter_for(tmp_path)[0], [], []
    head = model.drafter.head
    model.drafter.register_forward_hook(lambda _, __, output: hidden.append(output[0]))
    head.out.register_forward_hook(lambda _, __, output: seen.append(output[0]))
    token, state = model.generate(PROMPTS[:1], max_new_tokens=2)[0].token_ids[0], torch.zeros(8)
    with torch.no_grad():
        for h, logits in zip(hidden[0], seen, strict=True):
            g, c = head.gates(torch.cat([state, head.embedding.weight[token]])).chunk(2)
            state = g.sigmoid() * state + (1 - g.sigmoid()) * c.tanh()
            assert_close(logits, head.out.weight @ head.mix(torch.cat([state, h])))
            token = logits.argmax()


@pytest.mark.parametrize("history", [0, 5, "all"])
def test_a_session_equals_fresh_decoding_after_an_edited_a_repeated_and_an_interrupted_turn(tmp_path, history):
    model, plain = drafter_for(tmp_path, history=history)
    session, first, hidden = model.session(max_new_tokens=15), random_tokens(12), []
    model.drafter.register_forward_hook(lambda _, __, output: hidden.append(output))
    second = first + session.generate(first).token_ids + random_tokens(2)
    edited = [*second[:9], 251]

    def check(prompt):
        hidden.clear()
        result = session.generate(prompt)
        in_session = hidden[0]
        hidden.clear()
        fresh = Session(model.loop(DraftSampler(max_new_tokens=15), batch_size=1)).generate(prompt)
        assert (result.token_ids, fresh.token_ids, fresh.stats.reused_tokens) == (*[greedy(plain, prompt, 15)] * 2, 0)
        assert_close(in_session, hidden[0], atol=2e-4, rtol=1e-3)
        return result.stats.reused_tokens

    reused = [check(prompt) for prompt in (second, second, edited)]
    assert reused == [26, 28, 9]

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = model.drafter.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        session.generate([*edited[:3], 252, 253])
    hook.remove()
    check(edited)


def test_without_a_window_the_drafters_work_and_memory_do_not_depend_on_the_context(tmp_path):
    def cost(history, length):
        model = drafter_for(tmp_path, history=history)[0]
        stepper = model.stepper(DraftSampler(max_new_tokens=2))
        draft, profiler = stepper.draft, torch.profiler.profile(record_shapes=True)

        def profiled(*args):
            with profiler:
                return draft(*args)

        stepper.draft, model.stepper = profiled, lambda _: stepper
        model.generate([random_tokens(length)], max_new_tokens=2)
        kept = sum(isinstance(layer, tuple) for layer in stepper.cache.pool.layers)
        return [(event.name, event.input_shapes) for event in profiler.events()], kept

    assert cost(0, 10) == cost(0, 300)
    assert (cost(0, 10)[1], cost(5, 10)[1]) == (0, 2)
    assert cost("all", 10)[0] != cost("all", 300)[0]


def test_prompt_matches_are_drafted_and_counted_apart(tmp_path):
    index = MatchIndex(2)
    assert index.continuation([1, 2, 3, 4, 2], 3) == []
    assert index.continuation([1, 2, 3, 4, 2, 3], 3) == [4, 2, 3]
    model = drafter_for(tmp_path)[0]
    stats = model.generate([list(range(327))], max_new_tokens=4, prompt_match=1)[0].stats
    assert list(stats.speculation) == ["prompt"]
    assert "draft" not in stats.passes


@pytest.mark.parametrize(
    ("acceptance", "per_token", "best"), [(0.0, 0.1, 0), (1.0, 0.1, 7), (0.5, 0.1, 2), (0.5, 1.0, 0)]
)
def test_the_adaptive_length_settles_on_the_most_tokens_per_second(acceptance, per_token, best):
    def seconds(length):
        return 1 + 0.05 * (length > 0) + per_token * length

    def rate(length):
        return sum(acceptance**position for position in range(length + 1)) / seconds(length)

    assert max(range(8), key=rate) == best
    chooser, tokens, spent = AdaptiveLength(7), 0, 0
    for draws in torch.rand(2000, 7):
        length = chooser.choose(rows=1)
        accepted = int((draws[:length] < acceptance).cumprod(0).sum())
        chooser.observe(1, length, [accepted], seconds(length))
        tokens, spent = tokens + 1 + accepted, spent + seconds(length)
    assert tokens / spent > 0.93 * rate(best)


def test_drafts_that_do_not_pay_are_not_tried_anew_at_every_size_of_batch():
    chooser, spent, plain = AdaptiveLength(7), 0, 0
    for rows in range(64, 15, -1):
        for _ in range(10):
            length = chooser.choose(rows)
            seconds = rows * (1 + length)  # bound by arithmetic, so that no draft can pay
            chooser.observe(rows, length, [min(length, row % 2) for row in range(rows)], seconds)
            spent, plain = spent + seconds, plain + rows * (1 + min(length, 1) / 2)
    assert plain / spent > 0.9


def test_a_poor_drafter_costs_under_three_percent_as_the_context_grows_on_a_noisy_machine():
    chooser, tokens, spent, plain = AdaptiveLength(7), 0, 0, 0
    for step, (noise, draws) in enumerate(zip(1 + 0.3 * torch.rand(2000), torch.rand(2000, 7), strict=True)):
        length, one_token = chooser.choose(rows=1), float(noise) * (1 + step / 1000)
        accepted, seconds = int((draws[:length] < 0.1).cumprod(0).sum()), one_token * (1.5 if length else 1)
        chooser.observe(1, length, [accepted], seconds)
        tokens, spent, plain = tokens + 1 + accepted, spent + seconds, plain + (1 + accepted) * one_token
    assert plain / spent > 0.97
