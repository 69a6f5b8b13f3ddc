"""Every method's step survives being recorded, and waits for the device once."""

import copy
import warnings
import weakref
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from lit_dlm import Sampler
from lit_dlm.backbone.kv.cache import Segment, lay_out_segments
from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.kv.pages import PagePool
from lit_dlm.engine.scheduling import pool_size
from lit_dlm.engine.session import Session
from lit_dlm.engine.stepping import graphs
from lit_dlm.engine.stepping.launcher import Launcher
from tests.engine import stand_ins
from tests.methods.every_method import DECODERS, ONE_LAYER, decoder
from tests.tiny import random_tokens

HAS_GPU = torch.cuda.is_available()
PROMPTS = [random_tokens(length) for length in (5, 30, 8, 1, 12)]


def on_device(name, folder):
    model = decoder(name, folder)
    if HAS_GPU:
        return model.cuda()
    model.backbone.attention_backend = "reference"  # the other takes shortcuts on the CPU, by reading the spans
    return model


def answers(results):
    return [(result.token_ids, result.stats.passes) for result in results]


@pytest.mark.parametrize("name", DECODERS)
def test_a_few_graphs_give_the_answers_of_plain_calls_as_rows_come_and_go(name, recordings, tmp_path):
    model, settings = on_device(name, tmp_path), {"batch_size": 3, "seed": 0, "max_new_tokens": 13}
    expected = answers(model.generate(PROMPTS, cuda_graphs=False, **settings))
    assert not recordings
    assert answers(model.generate(PROMPTS, **settings)) == expected
    assert 1 <= len(recordings) <= 16


@pytest.mark.parametrize("name", DECODERS)
def test_a_second_generate_records_no_graph_even_with_other_values_of_the_settings(name, recordings, tmp_path):
    model, settings = on_device(name, tmp_path), {"temperature": 0.8, "top_p": 0.9, "seed": 0, "max_new_tokens": 13}
    settings |= {"threshold": 0.0} if name == "block_dlm" else {}
    model.generate(PROMPTS[:1], **settings)
    first, settings = len(recordings), settings | {"temperature": 1.3, "top_k": 5, "seed": 1, "max_new_tokens": 2}
    [expected] = model.generate(PROMPTS[:1], cuda_graphs=False, **settings)
    assert model.generate(PROMPTS[:1], **settings)[0].token_ids == expected.token_ids
    assert len(recordings) == first > 0


@pytest.mark.parametrize("name", ["block_dlm", "dlite with history"])
def test_graphs_end_only_when_the_pool_grows_and_padding_spares_what_it_holds(name, recordings, tmp_path, monkeypatch):
    monkeypatch.setattr(pool_size, "MOST_TOKENS", 128)
    model, counts = on_device(name, tmp_path), []
    session, prompt, stock_model = model.session(max_new_tokens=9), random_tokens(201), copy.deepcopy(model)
    for length in (9, 169, 21, 201):
        [expected] = stock_model.generate([prompt[:length]], max_new_tokens=9, cuda_graphs=False)
        assert session.generate(prompt[:length]).token_ids == expected.token_ids
        counts.append(len(recordings))
    assert counts[0] < counts[1] == counts[3]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", DECODERS)
def test_graphs_decode_in_bf16_and_are_freed_with_their_model(name, autocast, recordings, tmp_path):
    model = on_device(name, tmp_path)
    model.backbone.cast_weights(torch.float32 if autocast else torch.bfloat16)
    session = model.session(max_new_tokens=9)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        result, cache = session.generate(PROMPTS[0]), weakref.ref(model.engine().cache.pool)
    assert recordings
    assert len(result.token_ids) == 9 or result.finish_reason == "stop"
    del session, model
    assert cache() is None


@pytest.mark.parametrize(("widths", "tight", "grid"), [([32], 32, 128), ([17, 16], 48, 128), ([1, 1, 1], 3, 4)])
def test_padding_for_a_graph_follows_the_tokens_and_not_the_slots(widths, tight, grid):
    segments = [Segment.block_causal(slot, 0, [5] * width) for slot, width in enumerate(widths)]
    inputs = lay_out_segments(PagedCache(PagePool(4), slots=4), segments)
    for compile, expected in ((False, tight), (True, grid)):
        launcher = Launcher(torch.device("cpu"), Sampler(compile=compile))
        launcher.batch_size = 4
        assert len(launcher._pad(inputs).token_ids) == expected


def test_a_call_that_cannot_be_recorded_runs_plainly_with_a_warning(recordings, tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise graphs.RecordingError("this operator waits for the device")

    monkeypatch.setattr(graphs, "record", refuse)
    model = on_device("block_dlm", tmp_path)
    found, expected = (model.generate(PROMPTS, max_new_tokens=6, cuda_graphs=wanted) for wanted in (True, False))
    assert answers(found) == answers(expected)
    assert caplog.text.count("without CUDA graphs, more slowly: this operator waits") == 1


@pytest.mark.slow_if(lambda name, padded: not padded and name != "block_dlm")
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", DECODERS)
def test_a_step_waits_for_the_device_once(name, padded, tmp_path, monkeypatch):
    # The meta device has no autocast to ask about.
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    model, waits = decoder(name, tmp_path, ONE_LAYER), []
    sampler = replace(model.sampler, max_new_tokens=9)
    stepper = model.stepper(sampler)
    step, model.stepper = stepper.step, lambda _: stepper
    model.to("meta")
    for key, value in vars(stepper).items():
        if isinstance(value, torch.Tensor):
            setattr(stepper, key, value.to("meta"))
    stepper.launch.device, stepper.launch.static = torch.device("meta"), padded
    loop = model.loop(sampler, batch_size=2)

    def watched(*args):
        mode.found.clear()
        step(*args)
        waits.append(tuple(mode.found))

    stepper.step = watched
    with stand_ins.Waits() as mode:
        Session(loop).generate_all(PROMPTS[:3])
    assert set(waits) == {("read",) * (2 if getattr(sampler, "tree", 0) else 1)}  # the host lays a tree out


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("name", DECODERS)
def test_cuda_itself_counts_one_wait_in_a_step(name, recordings, tmp_path):
    session, waits = on_device(name, tmp_path).session(max_new_tokens=13, seed=0), []
    session.generate(PROMPTS[0])
    session.generate(PROMPTS[0])
    step = session._engine.stepper.step

    def watched(*args):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            step(*args)
            torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchronizing CUDA operation" in str(warning.message) for warning in caught))

    session._engine.stepper.step = watched
    session.generate(PROMPTS[0])
    assert set(waits) == {1}
