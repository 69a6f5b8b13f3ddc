import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

import lit_dlm
from lit_dlm.runs.traces import address
from tests.cli.shell import refused, run
from tests.data.chat.templates import CALL, TOOL, assistant, user
from tests.serving.servers import serving
from tests.tiny import read_rows, write_rows

KEY = "not/a-real-key"


def talk(*questions):
    return {"messages": [message for one in questions for message in (user(one), assistant(f"re {one}"))]}


@pytest.fixture
def server(monkeypatch):
    """It repeats the last message in capitals, unless `faults` has a status or a body for that message."""
    state = SimpleNamespace(asked=[], bodies=[], keys=set(), faults={})

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.bodies.append(body)
            state.asked.append(last := body["messages"][-1]["content"])
            state.keys.add(self.headers["Authorization"])
            status = state.faults.get(last, 200) if self.path == "/v1/chat/completions" else 404
            reply = {"choices": [{"message": assistant(last.upper()), "finish_reason": "stop"}]}
            if status == "hang up":
                return
            self.send_response(200 if status == "nonsense" else status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(reply if status == 200 else {"key": self.headers["Authorization"]}).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr(address, "RETRY", address.RETRY.new(total=1, backoff_factor=0))
    monkeypatch.setenv("LIT_DLM_API_KEY", KEY)
    write_rows(Path("talks.jsonl"), [talk("a", "b", "c"), {"turns": ["d", "e"]}])
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.005], daemon=True).start()
        state.command = f"answer m talks.jsonl --batch_size 1 --url http://127.0.0.1:{listening.server_port}/v1"
        yield state
        listening.shutdown()


def contents():
    return [[turn.get("message", {}).get("content") for turn in row["turns"]] for row in read_rows("answers.jsonl")]


def assert_no_key(*texts):
    files = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert not any(KEY.encode() in text for text in (*files, *map(str.encode, texts)))


def test_a_server_gets_the_recorded_history_with_its_tools_and_calls(server):
    called = [user("a") | {"weight": 0}, assistant("", tool_calls=[CALL])]
    result = {"role": "tool", "tool_call_id": "1", "content": "r"}
    write_rows(Path("talks.jsonl"), [{"messages": [*called, result], "tools": [TOOL]}, {"turns": ["d", "e"]}])
    run(f"{server.command} --max_new_tokens 9 --body '{{top_p: 0.5}}'")
    call = CALL | {"function": {"name": "lookup", "arguments": '{"city": "Oslo"}'}}
    settings = {"model": "m", "max_tokens": 9, "temperature": 0, "top_p": 0.5, "tools": [TOOL]}
    assert server.bodies[1] == settings | {"messages": [user("a"), assistant("", tool_calls=[call]), result]}
    assert server.bodies[3]["messages"] == [user("d"), assistant("D"), user("e")]
    assert (contents(), server.keys) == ([["A", "R"], ["D", "E"]], {f"Bearer {KEY}"})


@pytest.mark.parametrize("fault", [400, 500, "nonsense"])
def test_only_the_turns_that_failed_are_asked_again(fault, server, capsys):
    server.faults = {"b": fault, "d": fault}
    error = refused(server.command, capsys)
    assert "conversation 1, turn 2: the server" in error
    assert contents() == [["A", None, "C"], [None]]
    assert_no_key(error)
    server.faults, server.asked = {}, []
    run(server.command)
    assert (contents(), server.asked) == ([["A", "B", "C"], ["D", "E"]], ["b", "d", "e"])
    assert [row["turns_left_out"] for row in read_rows("answers.jsonl")] == [0, 0]


@pytest.mark.parametrize(("fault", "tries"), [(401, 1), (307, 1), (429, 2), ("hang up", 2)])
def test_a_server_that_is_unavailable_stops_the_command_and_no_answer_is_lost(fault, tries, server, capsys):
    server.faults = {"c": fault}
    error = refused(server.command, capsys)
    assert "the same command goes on" in error
    assert server.asked == ["a", "b", *"c" * tries]
    assert not Path("answers.jsonl").exists()
    assert_no_key(error)
    with Path("answers.jsonl.journal").open("a") as journal:
        journal.write('{"index": 0, "tu')  # as after a kill
    server.faults, server.asked = {"e": 401}, []
    refused(server.command, capsys)
    server.faults = {}
    run(f"{server.command} --limit 1")
    run(server.command)
    assert (contents(), server.asked) == ([["A", "B", "C"], ["D", "E"]], ["c", "d", "e", "e"])
    assert not Path("answers.jsonl.journal").exists()


def test_a_file_of_other_settings_or_conversations_is_left_alone_but_a_failed_one_may_be_mended(server, capsys):
    server.faults = {"e": 400}
    refused(server.command, capsys)
    before = Path("answers.jsonl").read_bytes(), Path("talks.jsonl").read_bytes()
    assert "another command, model or settings" in refused(f"{server.command} --temperature 1", capsys)
    assert "line 1, is not from `answer`" in refused(f"{server.command} --output talks.jsonl", capsys)
    assert before[1] == Path("talks.jsonl").read_bytes()
    write_rows(Path("talks.jsonl"), [talk("a", "x", "c")])
    assert "Conversation 1 is not the one" in refused(server.command, capsys)
    assert before[0] == Path("answers.jsonl").read_bytes()
    write_rows(Path("talks.jsonl"), [talk("a", "b", "c"), {"turns": ["f", "g"]}, talk("h")])
    run(server.command)
    assert contents() == [["A", "B", "C"], ["F", "G"], ["H"]]


def test_conversations_that_failed_may_be_taken_out_and_an_output_may_be_answered_anew(server, capsys):
    write_rows(Path("talks.jsonl"), [talk(name) for name in "abcd"])
    server.faults = {"b": 400, "d": 400}
    refused(server.command, capsys)
    write_rows(Path("talks.jsonl"), [talk(name) for name in "ac"])
    run(server.command)
    assert (contents(), server.asked) == ([["A"], ["C"]], [*"abcd"])
    run(server.command.replace("talks", "answers") + " --output again.jsonl --body '{day: 2025-01-31}'")
    assert [(row["index"], row["input"]) for row in read_rows("again.jsonl")] == [(0, talk("a")), (1, talk("c"))]
    assert server.bodies[-1]["day"] == "2025-01-31"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--top_p 0.5", "settings go in --body"),
        ("--body '{stream: true}'", "cannot set `stream`"),
        ("--body 3", "must be like"),
        ("--output .", "is a folder"),
        ("--batch_size 0", "at least 1"),
        ("--url 127.0.0.1", "--url must be like"),
        ("--fields '{text: turns}'", "line 1: there is no field"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_asked(flags, cause, server, capsys):
    assert cause in refused(f"{server.command} {flags}", capsys)
    assert server.asked == []


@pytest.mark.slow
def test_a_model_or_its_server_answers_every_turn_and_fit_reads_both_and_a_replay(trained, capsys, monkeypatch):
    talks = [talk("one", "two", "three"), talk("four", "five"), talk("six", "x" * 9000, "seven")]
    write_rows(Path("talks.jsonl"), talks)
    run("answer runs/lab-ar talks.jsonl --max_new_tokens 6 --trainer.accelerator cpu")
    model, rows = lit_dlm.load("runs/lab-ar", device="cpu"), read_rows("answers.jsonl")
    histories = [
        one["messages"][: 2 * n + 1] for one, count in zip(talks, (3, 2, 1), strict=True) for n in range(count)
    ]
    expected = model.generate(histories, max_new_tokens=6)
    assert [turn["token_ids"] for row in rows for turn in row["turns"]] == [one.token_ids for one in expected]
    assert [row["turns_left_out"] for row in rows] == [0, 0, 2]

    monkeypatch.setenv("LIT_DLM_API_KEY", KEY)
    with serving(model, api_key=KEY) as ours:
        command = f"answer m talks.jsonl --url {ours.url}/v1 --max_new_tokens 6 --output served.jsonl"
        assert "2 turns failed" in refused(command, capsys)
    served = [turn for row in read_rows("served.jsonl") for turn in row["turns"] if "error" not in turn]
    assert [turn["message"] for turn in served] == [one.message for one in expected]

    run("predict --ckpt_path runs/lab-ar --data.predict talks.jsonl --data.replay true --output replay.jsonl")
    for config, name, count in (
        ("dlite", "answers", 3),
        ("dlite", "replay", 3),
        ("dlite", "served", 3),
        ("dlm", "answers", 6),
    ):
        capsys.readouterr()
        data = f"--data.train {name}.jsonl --data.val {name}.jsonl --trainer.default_root_dir runs/{config}-{name}"
        run(f"fit --config lab/{config}.yaml {data}")
        said = capsys.readouterr().err
        assert f"read as replays, {count} examples" in said
        assert "another length" not in said
