"""Refusals, limits, and clients that go away or stop reading."""

import json
import socket
from contextlib import contextmanager

import pytest

from lit_dlm.engine.asking.reading import Reading
from lit_dlm.engine.steering import Steering
from tests.serving.servers import QUESTION, serving, wait_until

CHAT, JSON = "/v1/chat/completions", {"content-type": "application/json"}
ENDLESS = {"messages": QUESTION, "ignore_eos": True, "max_tokens": 8000}
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def server(models):
    with serving(models("autoregressive"), batch_size=2, max_queue=1) as running:
        yield running


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]["message"]


def schema(**keys):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": keys}}}


@contextmanager
def unread(server, body, length=None):
    """A request whose answer nobody reads."""
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", server.port))
        content = json.dumps(body)
        head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\ncontent-length: "
        connection.sendall(f"{head}{length or len(content)}\r\n\r\n{content}".encode())
        yield connection


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"threshold": 0.5}, "threshold"),
        ({"compile": True}, "compile"),
        ({"temperature": "hot"}, "temperature"),
        ({"n": 17}, "n: "),
        ({"n": 4}, "takes 3 at once"),
        ({"stop": ""}, "stop"),
        ({"stop": "\ud83d"}, "whole Unicode"),
        ({"top_p": float("nan")}, "finite"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_completion_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice names g"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "enable_thinking"),
        ({"chat_template_kwargs": {"role": 1}}, "role"),
        (schema(**{"$ref": "#"}), "response_format"),
        ({"continue_final_message": True}, "continue_final_message"),
        (schema(type="array", uniqueItems=True), "uniqueItems"),
        (schema(**{"$ref": "other.json"}), "response_format"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "é" * 9000}]}, "context of 8192"),
        ({"messages": [{"role": "user", "content": "a" * 5_000_000}]}, "characters"),
        ({"metadata": json.loads('{"a":' * 101 + "1" + "}" * 101)}, "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(server, settings, named):
    body = json.dumps({"messages": QUESTION, "stream": True, **settings})
    assert named in error_of(server.http.post(CHAT, content=body, headers=JSON), 400)


def test_a_request_names_no_class_no_other_model_and_no_endless_pass(models):
    with serving(models("sigma")) as server:
        for name, value in {"solver": {"class_path": "os.system"}, "steps": 10**9, "grid": "a.yaml"}.items():
            assert name in error_of(server.http.post(CHAT, json={"messages": QUESTION, name: value}), 400)
        assert error_of(server.http.post(CHAT, json={"messages": QUESTION, "model": "runs/other"}), 404)
        assert server.chat(extra_body={"steps": 3, "grid": "learned", "self_conditioning": False}).choices


def test_bodies_that_are_no_request(server):
    for content, cause in {"{": "not valid JSON", "[" * 100_000: "nested", "[]": "", b"\xff": ""}.items():
        assert cause in error_of(server.http.post(CHAT, content=content, headers=JSON), 400)
    assert "Content-Type" in error_of(server.http.post(CHAT, content=json.dumps(ENDLESS)), 400)
    assert error_of(server.http.get("/v1/nothing"), 404)
    assert error_of(server.http.get(CHAT), 405)


def test_a_large_body_is_refused_by_its_header_or_as_it_comes(server):
    with unread(server, {}, length=10**10) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert error_of(server.http.post(CHAT, content=iter([b" " * (1 << 20)] * 9), headers=JSON), 413)
    assert "commas" in error_of(server.http.post("/v1/completions", json={"prompt": [1.5] * 400_000}), 413)
    assert "prompt.1: " in error_of(server.http.post("/v1/completions", json={"prompt": [1, 1.5]}), 400)


def test_an_answer_ends_where_a_fixed_cache_does(models):
    with serving(models("autoregressive"), cache_tokens=128) as server:
        found = server.chat(max_tokens=None, extra_body={"ignore_eos": True})
    assert (found.choices[0].finish_reason, found.usage.total_tokens) == ("length", 64)  # One page is for copying.


def test_rare_settings_neither_cost_others_their_cache_nor_count_as_the_servers_fault(models):
    with serving(models("sigma")) as server:
        server.chat()
        for guidance in range(3, 13):
            server.chat(max_tokens=1, extra_body={"guidance": guidance})
        assert server.chat().usage.prompt_tokens_details.cached_tokens
        assert error_of(server.http.post(CHAT, json={"messages": QUESTION, "logit_temperature": 1e-40}), 400)


def test_a_fault_in_reading_an_answer_is_reported(server, monkeypatch):
    monkeypatch.setattr(Reading, "add", lambda *_, **__: 1 / 0)
    assert error_of(server.http.post(CHAT, json={"messages": QUESTION, "max_tokens": 2}), 500)
    assert "server_error" in server.http.post(CHAT, json=ENDLESS | {"stream": True}).text
    wait_until(lambda: server.engine.load[:3] == (0, 0, 0))


def test_the_key_guards_all_but_health(models):
    with serving(models("autoregressive"), api_key="secret") as server:
        for path in ("/v1/models", "/metrics", "/openapi.json", "/health/", CHAT):
            for key in ("", "Bearer secre", "Basic secret", "Bearer é".encode()):
                assert error_of(server.http.get(path, headers={"authorization": key}), 401)
        assert server.http.get("/health").status_code == 200
        assert server.chat().choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_and_a_disconnect_frees_its_rows(server, stream):
    before = server.metrics().get("answers_total cancelled", 0)
    with unread(server, ENDLESS | {"n": 3, "stream": stream}):
        wait_until(lambda: server.engine.load[:2] == (2, 1))
        refused = server.http.post(CHAT, json=ENDLESS)
        assert error_of(refused, 429)
        assert refused.headers["retry-after"]
    wait_until(lambda: server.engine.load[:3] == (0, 0, 0))
    assert server.metrics()["answers_total cancelled"] == before + 3


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_up_no_other(server):
    expected, before = server.chat(seed=0).choices, server.metrics()["generated_tokens_total"]
    with unread(server, ENDLESS | {"stream": True, "logprobs": True, "top_logprobs": 20}):  # 12 MB
        wait_until(lambda: server.metrics()["generated_tokens_total"] == before + 8000)
        assert server.chat(seed=0).choices == expected


def test_a_fault_in_decoding_is_an_error_for_its_request_alone(server, monkeypatch):
    expected = server.chat(seed=0).choices
    monkeypatch.setattr(Steering, "adjust", lambda *_: open("/no/such/file"))  # noqa: PTH123, SIM115
    body = {"messages": QUESTION, "logprobs": True}
    assert "/no/" not in error_of(server.http.post(CHAT, json=body), 500)
    assert "server_error" in server.http.post(CHAT, json=body | {"stream": True}).text
    assert server.chat(seed=0).choices == expected
