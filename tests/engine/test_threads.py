"""Several threads on one model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lit_dlm import Autoregressive
from lit_dlm.backbone.layout import Layout
from tests.methods.dlite.drafters import greedy
from tests.tiny import random_tokens, stock, tiny

PROMPTS = [random_tokens(length) for length in (3, 70, 8, 1, 13, 130, 5, 21)]
PATIENCE = 120  # seconds after which a thread counts as stuck


def in_threads(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items, timeout=PATIENCE))


@pytest.mark.parametrize("activation", ["silu", "gelu"], ids=["fused", "plain"])
@pytest.mark.parametrize("shared_session", [False, True])
def test_each_thread_gets_the_tokens_of_transformers_and_the_model_can_still_train(activation, shared_session):
    model = tiny(Autoregressive, config={"hidden_act": activation})
    session = model.session(max_new_tokens=20)

    def ask(prompt):
        pieces = []
        own = session if shared_session else model.session(max_new_tokens=20)
        result = own.generate(prompt, stream=lambda update: pieces.append((update.text, threading.get_ident())))
        assert "".join(text for text, _ in pieces) == result.text
        assert {thread for _, thread in pieces} == {threading.get_ident()}
        return result.token_ids

    assert in_threads(ask, PROMPTS) == [greedy(stock(model), prompt, 20) for prompt in PROMPTS]
    assert model.backbone.training
    model.backbone(torch.tensor([1, 2, 3]), Layout.causal(torch.arange(3))).sum().backward()


def test_a_caller_that_waits_in_its_stream_holds_up_no_other_and_keeps_its_own_weights():
    model, is_inside, other_is_done = tiny(Autoregressive), threading.Event(), threading.Event()

    def wait(_):
        is_inside.set()
        assert other_is_done.wait(PATIENCE)

    def first():
        return model.session(max_new_tokens=40).generate(PROMPTS[0], stream=wait).token_ids

    def second():
        assert is_inside.wait(PATIENCE)
        model.generate([PROMPTS[0]], max_new_tokens=10, int8=True)
        other_is_done.set()

    assert in_threads(lambda call: call(), [first, second])[0] == greedy(stock(model), PROMPTS[0], 40)


def test_one_thread_steps_while_others_add_and_abort():
    model, ends = tiny(Autoregressive), {}
    engine = model.engine(batch_size=3, max_new_tokens=12)

    def ask(prompt):
        engine.abort(engine.add(prompt[::-1], max_new_tokens=500))
        return engine.add(prompt)

    with ThreadPoolExecutor(4) as threads:
        asked = [threads.submit(ask, prompt) for prompt in PROMPTS]
        while not all(future.done() for future in asked) or engine.is_busy:
            ends |= {progress.request_id: progress.result for progress in engine.step() if progress.result}
    assert [ends[future.result()].token_ids for future in asked] == [greedy(stock(model), x, 12) for x in PROMPTS]
    assert model.engine().cache.pool.held == 0
