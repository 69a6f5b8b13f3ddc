"""Requests that come and go, in any company, get the answers that they get alone."""

import copy
import gc
import pickle
import random
import weakref
from dataclasses import dataclass, replace

import pytest
import torch

from lit_dlm import Autoregressive, Sampler, UserError
from lit_dlm.backbone.kv.pages import PagePool
from lit_dlm.engine.scheduling import groups, pool_size, scheduler
from lit_dlm.engine.session import Session
from lit_dlm.methods.block_dlm import BlockSampler
from lit_dlm.methods.sigma import DDIM
from tests.methods.dlite.drafters import greedy
from tests.methods.every_method import DECODERS, METHODS, decoder
from tests.released.two_ahead import TwoAhead
from tests.tiny import chat, documents, random_tokens, stock, tiny, whole_batch


def alone(model, prompt, **settings):
    return Session(model.loop(replace(model.sampler, **settings), batch_size=1)).generate(prompt)


def drain(engine):
    """Request id → its last report."""
    ends = {}
    while engine.is_busy:
        ends |= {progress.request_id: progress for progress in engine.step() if progress.result or progress.error}
    return ends


def test_the_reports_of_each_step_add_up_to_the_tokens_of_transformers():
    model, prompts = tiny(Autoregressive), [random_tokens(5), random_tokens(9)]
    engine, plain = model.engine(max_new_tokens=4), stock(model)
    assert (engine.is_busy, engine.step()) == (False, [])
    expected = {engine.add(prompts[0]): greedy(plain, prompts[0], 4)}
    seen = engine.step()
    expected[engine.add(prompts[1], max_new_tokens=7)] = greedy(plain, prompts[1], 7)
    while engine.is_busy:
        seen += engine.step()
    for number, tokens in expected.items():
        own = [progress for progress in seen if progress.request_id == number]
        assert [token for progress in own for token in progress.token_ids] == own[-1].result.token_ids == tokens
        assert not any(progress.result for progress in own[:-1])


def mixed_settings(name, rng):
    settings = {
        "seed": rng.randrange(99),
        "max_new_tokens": rng.randrange(1, 40),
        "temperature": rng.choice([0, 0.7, 1.2]),
        "top_k": rng.choice([0, 4]),
        "top_p": rng.choice([1.0, 0.8]),
        "stop_strings": rng.choice([(), ("e",)]),
    }
    if name == "block_dlm":
        settings |= {"threshold": rng.choice([0.05, 0.5]), "block_size": rng.choice([None, 5])}
    return settings | ({"steps": rng.choice([1, 2])} if name == "sigma" else {})


@pytest.mark.parametrize("name", DECODERS)
def test_mixed_settings_shared_prefixes_aborts_and_a_small_cache_change_no_answer(name, tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "PREFILL_CHUNK", 50)
    monkeypatch.setattr(scheduler, "PREFILL_BUDGET", 120)
    model, rng, common = decoder(name, tmp_path), random.Random(0), random_tokens(130)
    engine, asked, ends = model.engine(batch_size=6, cache_tokens=9 * 64), {}, {}
    for index in range(15):
        prompt = common[: rng.choice([0, 40, 64, 100, 130])] + random_tokens(rng.randrange(1, 30), seed=index % 3)
        settings = mixed_settings(name, rng)
        asked[engine.add(prompt, **settings)] = prompt, settings
        ends |= {progress.request_id: progress for progress in engine.step() if progress.result}
        if index % 4 == 3 and (number := rng.choice(list(asked))) not in ends:
            engine.abort(number)
            del asked[number]
    ends |= drain(engine)
    assert ends.keys() == asked.keys()
    for number, (prompt, settings) in asked.items():
        found, expected = ends[number].result, alone(model, prompt, **settings)
        assert (found.token_ids, found.text, found.stats.tpf) == (expected.token_ids, expected.text, expected.stats.tpf)
    assert any(end.result.stats.reused_tokens for end in ends.values())
    assert engine.cache.pool.held == 0


@pytest.mark.parametrize("name", [*DECODERS, "outside"])
def test_a_row_that_gives_its_pages_back_goes_on_with_the_same_answer(name, tmp_path, monkeypatch):
    model = tiny(TwoAhead) if name == "outside" else decoder(name, tmp_path)
    model.codec.stop_token_ids, saved, save = (), [], PagePool.save
    monkeypatch.setattr(PagePool, "save", lambda pool, pages: saved.append(pages) or save(pool, pages))
    prompts, settings = [random_tokens(40, seed) for seed in range(3)], {"seed": 1, "max_new_tokens": 40}
    engine = model.engine(cache_tokens=6 * 64, **settings)
    numbers = [engine.add(prompt) for prompt in prompts]
    ends = drain(engine)
    assert [ends[n].result.token_ids for n in numbers] == [alone(model, p, **settings).token_ids for p in prompts]
    # Of an outside stepper it is not known how far a step goes, so its rows wait until all of their answer fits.
    assert bool(saved) == (name != "outside")


def test_rows_with_different_settings_share_their_passes():
    model, widths = tiny(Autoregressive), []
    model.backbone.register_forward_pre_hook(lambda _, args: widths.append(len(args[0])))
    first, second = model.engine(max_new_tokens=3), model.engine(max_new_tokens=3, temperature=1.0, seed=0)
    first.add([1, 2]), first.add([3], top_k=2, temperature=0.5, seed=0), second.add([4, 5, 6])
    drain(first)
    assert widths == [6, 3, 3]
    assert len(drain(second)) == 1


def test_a_long_prompt_is_read_in_chunks_while_other_rows_go_on(monkeypatch):
    monkeypatch.setattr(groups, "PREFILL_CHUNK", 20)
    monkeypatch.setattr(scheduler, "PREFILL_BUDGET", 20)
    engine = tiny(Autoregressive).engine(max_new_tokens=30)
    short = engine.add([1, 2])
    engine.step()
    long = engine.add(random_tokens(100))
    assert [[progress.request_id for progress in engine.step()] for _ in range(5)] == [[short]] * 4 + [[short, long]]


def test_requests_start_in_order_of_arrival_and_an_abort_frees_its_place_at_once():
    model = tiny(Autoregressive)
    engine = model.engine(batch_size=1, max_new_tokens=9)
    first, dropped, second, third = (engine.add([token]) for token in range(4))
    engine.abort(dropped)
    assert [progress.request_id for progress in engine.step()] == [first]
    engine.abort(first)
    assert model.engine().cache.pool.held == 0
    assert list(drain(engine)) == [second, third]
    engine.abort(second)  # it has ended


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([10**6], {}, "not a token id"),
        ([1], {"temperature": -1}, "temperature must be"),
        ([1], {"threshold": 0.5}, "no setting 'threshold'"),
        ([1], {"max_new_tokens": 500}, "cache of 576 tokens, and there is room for 256: lower max_new_tokens"),
    ],
)
def test_a_bad_request_is_refused_alone(prompt, settings, message):
    model = tiny(Autoregressive)
    engine = model.engine(cache_tokens=256, max_new_tokens=5)
    good = engine.add([7, 8])
    engine.step()
    with pytest.raises(UserError, match=message):
        engine.add(prompt, **settings)
    assert drain(engine)[good].result.token_ids == greedy(stock(model), [7, 8], 5)


@dataclass(frozen=True)
class Failing(BlockSampler):
    fails: bool = False

    def accept(self, confidence):
        if self.fails:
            raise ZeroDivisionError
        return confidence > 1


def test_a_fault_in_a_pass_ends_only_the_requests_in_it(tmp_path):
    model = METHODS["block_dlm"](tmp_path, sampler=Failing(max_new_tokens=6))
    engine = model.engine()
    bad, good = engine.add([1, 2], fails=True), engine.add([1, 2])
    ends = drain(engine)
    assert isinstance(ends[bad].error, ZeroDivisionError)
    assert ends[good].result.token_ids == alone(model, [1, 2]).token_ids
    assert model.engine().cache.pool.held == 0


def test_a_sampler_of_ones_own_chooses_the_tokens(tmp_path):
    @dataclass(frozen=True)
    class Always(Failing):
        token: int = 0

        def choose(self, logits, uniform):
            return torch.full((len(logits),), self.token)

    engine = METHODS["block_dlm"](tmp_path).engine(sampler=Always(max_new_tokens=3))
    numbers = [engine.add([1], token=token) for token in (5, 6)]
    ends = drain(engine)
    assert [ends[number].result.token_ids for number in numbers] == [[5, 5, 5], [6, 6, 6]]


def test_an_interrupt_in_the_bookkeeping_leaves_the_model_sound(monkeypatch):
    model, prompt, release = tiny(Autoregressive), random_tokens(70), PagePool.release

    def interrupt(*_):
        monkeypatch.setattr(PagePool, "release", release)
        raise KeyboardInterrupt

    waiting = model.engine()
    number = waiting.add([1], max_new_tokens=50)
    monkeypatch.setattr(PagePool, "release", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.generate([prompt], max_new_tokens=2)
    assert "interrupted" in str(drain(waiting)[number].error)
    assert model.generate([prompt], max_new_tokens=5)[0].token_ids == greedy(stock(model), prompt, 5)
    assert model.engine().cache.pool.held == 0


def test_memory_follows_the_tokens_in_use_and_not_the_limit():
    model = tiny(Autoregressive, config={"max_position_embeddings": 2**20})
    engine = model.engine(max_new_tokens=10**6)
    for token in range(16):
        engine.add([token])
    engine.step()
    pool = model.engine().cache.pool
    assert (pool.held, pool._untouched, pool.size) == (16, 2 + 16, pool_size.MOST_TOKENS // 64)


def trained_by_a_fused_optimiser(model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.1, fused=True)
    model(whole_batch(documents(chat(random_tokens(4), random_tokens(19)))))["loss"].backward()
    optimizer.step()


def written_to(model):
    with torch.no_grad():
        list(model.parameters())[-1].neg_()


@pytest.mark.parametrize("change", [trained_by_a_fused_optimiser, written_to, lambda model: model.free_engine()])
@pytest.mark.parametrize("name", ["autoregressive", "sigma", "dlite with history"])
def test_the_cache_ends_when_any_weight_changes_or_it_is_freed(name, change, tmp_path):
    model, prompt = decoder(name, tmp_path), random_tokens(30)
    session = model.session(max_new_tokens=5, seed=0)
    session.generate(prompt)
    assert session.generate(prompt).stats.reused_tokens == 29
    pool = weakref.ref(model.engine().cache.pool)
    change(model)
    again = session.generate(prompt)
    assert (again.token_ids, again.stats.reused_tokens) == (alone(model, prompt, max_new_tokens=5, seed=0).token_ids, 0)
    assert pool() is None


@pytest.mark.parametrize("name", DECODERS)
def test_a_model_that_has_decoded_can_be_copied_and_is_freed_without_the_garbage_collector(name, tmp_path):
    model, settings = decoder(name, tmp_path), {"max_new_tokens": 5, "seed": 0}
    [expected] = model.generate([[1, 2]], **settings)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.generate([[1, 2]], **settings)[0].token_ids == expected.token_ids
    pool = weakref.ref(model.engine().cache.pool)
    gc.disable()
    try:
        del model
        assert pool() is None
    finally:
        gc.enable()


def test_a_setting_of_the_model_that_changes_between_calls_is_heeded(tmp_path):
    model, other, prompt = *(METHODS["block_dlm"](tmp_path) for _ in range(2)), random_tokens(21)
    before = model.generate([prompt], max_new_tokens=9)[0].token_ids
    model.block_size = other.block_size = 3
    after, expected = (one.generate([prompt], max_new_tokens=9)[0].token_ids for one in (model, other))
    assert before != after == expected


def test_a_stream_callback_may_itself_generate():
    model, inner = tiny(Autoregressive), []
    session = model.session(sampler=Sampler(max_new_tokens=3))
    outer = session.generate([1, 2], stream=lambda _: inner.append(session.generate([3]).token_ids))
    assert (outer.token_ids, inner) == (greedy(stock(model), [1, 2], 3), [greedy(stock(model), [3], 3)] * 3)


class Noisy(DDIM):
    """No dataclass of its own, so all its instances are equal. How often it draws depends on the data."""

    def __init__(self, size):
        object.__setattr__(self, "size", size)

    def step(self, here, gamma, before, noise):
        return super().step(here, gamma, before, noise) + (self.size * noise() if here.y.min() < 0 else 0)


def test_solvers_of_ones_own_are_not_taken_for_each_other_and_draw_as_they_like(tmp_path):
    model = decoder("sigma", tmp_path)
    solvers = DDIM(), Noisy(0), Noisy(9)
    plain, quiet, loud = (model.generate([[1]], solver=x, seed=0, max_new_tokens=4)[0].token_ids for x in solvers)
    assert plain == quiet != loud


def test_another_rows_nan_does_not_stay_in_the_pages():
    model, prompts = tiny(Autoregressive, config={"hidden_act": "gelu"}), [random_tokens(70), [1]]
    engine = model.engine(cache_tokens=5 * 64, max_new_tokens=4)
    engine.add(random_tokens(200)), drain(engine)
    with torch.inference_mode():
        for stored in engine.cache.pool._tensors():
            stored[:, 2 * 64 :] = torch.nan
    for prompt in prompts:
        engine.add(prompt)
    assert [end.result.token_ids for end in drain(engine).values()] == [greedy(stock(model), x, 4) for x in prompts]


def test_a_top_p_below_fp32s_least_is_greedy_alone_and_in_company():
    model = tiny(Autoregressive)
    engine, expected = model.engine(max_new_tokens=4), greedy(stock(model), [1], 4)
    engine.add([1], temperature=1, top_p=1e-50), engine.add([1])
    assert [end.result.token_ids for end in drain(engine).values()] == [expected] * 2
    assert alone(model, [1], temperature=1, top_p=1e-50, max_new_tokens=4).token_ids == expected


def test_the_plain_and_the_fused_decoder_take_turns_on_a_bf16_model(monkeypatch):
    monkeypatch.setattr("lit_dlm.engine.stepping.launcher.call_compiled", lambda method, *args: method(*args))
    model = tiny(Autoregressive)
    model.backbone.cast_weights(torch.bfloat16)
    first, _, again = (model.generate([[1, 2]], compile=on, max_new_tokens=3)[0] for on in (False, True, False))
    assert first.token_ids == again.token_ids


def test_what_nobody_can_use_any_more_is_freed():
    model = tiny(Autoregressive)
    shared, own = model.engine(), model.engine(cache_tokens=1000)
    shared.add([1]), shared.step()
    pools = [weakref.ref(engine.cache.pool) for engine in (shared, own)]
    del shared, own
    assert (pools[0]().held, pools[1]()) == (0, None)
    model.to("meta")
    assert pools[0]() is None


def test_a_method_with_a_loop_of_its_own_generates_through_it():
    class Brief(Autoregressive):
        def loop(self, sampler, batch_size):
            return super().loop(replace(sampler, max_new_tokens=2), batch_size)

    assert len(tiny(Brief).generate([[1]])[0].token_ids) == 2
