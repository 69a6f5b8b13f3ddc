"""Many requests at once, of which a third go away."""

import gc
import json
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving.servers import serving, wait_until

SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": {"type": "integer"}}}}
STEERED = [{"logprobs": True}, {"frequency_penalty": 1}, {"response_format": SCHEMA}]
OWN = {
    "autoregressive": STEERED,
    "dlite": [*STEERED, {"draft_length": 2}, {"adaptive": True}],
    "self-speculation": STEERED,
    "block_dlm": [{"threshold": 0.05}, {"block_size": 2}],
    "sigma": [{"steps": 1}, {"guidance": 1}],
}


def request(number, own):
    chance = random.Random(number)
    text = "Ann has 3 pens , " * chance.choice([1, 20]) + f"buys {number}"
    sampling = chance.choice([{"temperature": 0}, {"temperature": 1, "top_k": 5}, {"temperature": 1.5, "top_p": 0.8}])
    body = {"messages": [{"role": "user", "content": text}], "seed": number, "max_tokens": chance.randint(1, 24)}
    return body | sampling | chance.choice([{}, {"n": 2}, {"stop": "a"}, *own])


def answer(server, body, cancels=False):
    """The text of each choice."""
    texts = {}
    with server.http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as response:
        assert response.status_code == 200
        for line in response.iter_lines():
            if cancels:
                return None
            if line.startswith("data: {"):
                [choice] = json.loads(line[6:])["choices"]
                texts[choice["index"]] = texts.get(choice["index"], "") + choice["delta"].get("content", "")
    return texts


def crowd(server, numbers, own):
    with ThreadPoolExecutor(64) as pool:
        return list(pool.map(lambda number: answer(server, request(number, own), number % 3 == 0), numbers))


@pytest.mark.slow_if(lambda name: name != "dlite")
@pytest.mark.parametrize("name", OWN)
def test_64_requests_at_once_get_the_answers_that_they_get_alone(models, name):
    with serving(models(name), batch_size=24, cache_tokens=2048) as server:
        together = crowd(server, range(64), OWN[name])
    with serving(models(name)) as server:
        assert together == [answer(server, request(n, OWN[name])) if n % 3 else None for n in range(64)]


@pytest.mark.slow
def test_5000_requests_leave_no_page_held_and_no_memory(models):
    def settle():
        wait_until(lambda: server.engine.load[:3] == (0, 0, 0))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with serving(models("dlite"), batch_size=32, cache_tokens=8192) as server:
        crowd(server, range(4000), OWN["dlite"])
        tracemalloc.start()  # It slows everything down, so it sees only the end.
        try:
            crowd(server, range(4000, 4300), OWN["dlite"])
            before = settle()
            crowd(server, range(4300, 5000), OWN["dlite"])
            assert settle() - before < 300_000
        finally:
            tracemalloc.stop()
        assert "answers_total error" not in server.metrics()
