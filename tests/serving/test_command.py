"""`serve` as a process of its own, and the load benchmark."""

import json
import os
import signal
import socket

import openai
import pytest

from benchmarks import serving as benchmark
from tests.cli.shell import refused, run
from tests.serving.servers import serve_command, serving
from tests.tiny import SIZES, write_rows

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": {}}}}}]
SKIES = {"Oslo": "rain", "Rome": "sun"}


def train_to_call(folder):
    """A model that asks for a city's weather, and then reports it."""
    rows = [
        {
            "messages": [
                {"role": "user", "content": city},
                {"role": "assistant", "tool_calls": [{"name": "weather", "arguments": {"city": city}}]},
                {"role": "tool", "content": sky},
                {"role": "assistant", "content": f"It has {sky}."},
            ],
            "tools": TOOLS,
        }
        for city in SKIES
        for sky in SKIES.values()
    ]
    data, sizes = write_rows(folder / "calls.jsonl", rows), json.dumps(SIZES | {"initializer_range": 0.05})
    run(
        f"fit --model Autoregressive --model.backbone builtin:qwen3 --model.config_overrides '{sizes}' "
        f"--model.optimizer.learning_rate 0.01 --data.train {data} --data.val {data} --data.batch_size 4 "
        f"--trainer.max_steps 600 --trainer.accelerator cpu --trainer.default_root_dir {folder / 'run'}"
    )
    return folder / "run"


@pytest.mark.slow
def test_a_tool_loop_and_then_sigterm_lets_a_stream_end(tmp_path):
    with serve_command(train_to_call(tmp_path), "--name", "m", env=os.environ | {"LIT_DLM_API_KEY": "k"}) as (url, job):
        create = openai.OpenAI(base_url=url, api_key="k").chat.completions.create
        for city, sky in SKIES.items():
            messages = [{"role": "user", "content": city}]
            while (choice := create(model="m", messages=messages, tools=TOOLS).choices[0]).message.tool_calls:
                [call] = choice.message.tool_calls
                result = SKIES[json.loads(call.function.arguments)["city"]]
                messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
            assert (choice.message.content, len(messages)) == (f"It has {sky}.", 3)
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=url, api_key="other").models.list()
        options = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        chunks = create(model="m", messages=messages[:1], max_tokens=3000, stream=True, **options)
        job.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].usage.completion_tokens == 3000
        assert job.wait(60) == 0


def test_a_taken_port_and_an_empty_key_are_refused_before_a_model_loads(capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refused(f"serve nothing --port {taken.getsockname()[1]}", capsys)
    monkeypatch.setenv("LIT_DLM_API_KEY", "")
    assert "key is empty" in refused("serve nothing", capsys)


def test_the_benchmark_counts_what_the_server_counts(models, tmp_path):
    turns = [{"role": role, "content": "Ann has 3 pens " * 9} for role in ("user", "assistant") * 3]
    flags = f"--data {write_rows(tmp_path / 'a.jsonl', [{'messages': turns}])} --output {tmp_path / 'out.json'}"
    with serving(models("autoregressive")) as server:
        benchmark.main(f"--url {server.url}/v1 --concurrency 4 --max_tokens 3 {flags}".split())
        counted = server.metrics()
    [row] = json.loads((tmp_path / "out.json").read_text())
    assert row["requests"] == 8 * 3 == counted["time_to_first_token_seconds_count"] - 1
    assert row["reuse"] == pytest.approx(counted["reuse_rate"], abs=0.01)
    with pytest.raises(ValueError):  # noqa: PT011
        benchmark.on_this_machine("http://192.0.2.1/v1")
