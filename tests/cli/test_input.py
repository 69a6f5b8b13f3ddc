"""Configs as people save them, and data through the commands."""

import io
import json
import re
from pathlib import Path

import pytest

from lit_dlm.config.files import read_config
from lit_dlm.config.parsed import Parsed
from lit_dlm.errors import UserError
from tests.cli.shell import refused, run
from tests.tiny import write_rows

CONFIG = """\
data:
  train: 2024-01-02
  val: "1e5"
  test: café 😀
  predict: 1:30
  token_budget: 3e5
  batch_size: 010
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_the_parser_gets_the_values_as_they_are_written(encoding):
    Path("a.yaml").write_text(CONFIG, encoding=encoding, newline="\r\n")
    data = Parsed(["fit", "--config", "lab/ar.yaml", "--config", "a.yaml"]).settings.data
    assert (data.train, data.val, data.test, data.predict) == ("2024-01-02", "1e5", "café 😀", "1:30")
    assert (data.token_budget, data.batch_size) == (300_000, 10)


def test_an_exponent_makes_a_number_and_a_merged_key_may_be_set_again():
    Path("a.yaml").write_text("a: &a {lr: 1e-5, b: -.5}\nc: {<<: *a, b: 1_000}")
    assert read_config(Path("a.yaml")) == {"a": {"lr": 0.00001, "b": -0.5}, "c": {"lr": 0.00001, "b": 1000}}


def test_a_section_may_be_a_file_beside_the_config():
    Path("lab/part.yaml").write_text("batch_size: 77")
    Path("lab/whole.yaml").write_text("data: part.yaml")
    assert Parsed(["fit", "--config", "lab/ar.yaml", "--config", "lab/whole.yaml"]).settings.data.batch_size == 77


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: 1\nb: caf\xe9", "line 2: the byte 0xe9 in 'a: 1 b: caf?' cannot be decoded; save the file as UTF-8"),
        (b"a:\n\tb: 1", r"line 2, '\tb: 1': YAML takes no tab here"),
        (b"a:\n  b: 1\n  b: 2", "line 3, 'b: 2': `b` is set in line 2 already"),
        (b"a:\n  b:\xc2\xa01", "line 2, 'b:\\xa01': a no-break space"),
        (b"a: " + b"[" * 600, "nested too deeply"),
        (b"", "must hold settings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_config_gets_its_line_and_the_cause(content, message):
    Path("a.yaml").write_bytes(content)
    with pytest.raises(UserError, match=re.escape(message)):
        read_config(Path("a.yaml"))


def test_fit_test_and_predict_read_standard_input_and_a_mapping_stays_with_its_files(monkeypatch):
    def piped(text, command):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        run(command)

    rows = "".join(json.dumps({"q": f"{i} ?", "a": i}) + "\n" for i in range(12))
    Path("own.jsonl").write_text(rows)
    mapping = "--data.fields '{prompt: q, answer: a}' --data.test own.jsonl"
    piped(rows, f"fit --config lab/ar.yaml --data.train - {mapping} --trainer.max_steps 1")
    assert Parsed(["test", "--ckpt_path", "runs/lab-ar"]).settings.data.fields == {"prompt": "q", "answer": "a"}
    model = "--ckpt_path runs/lab-ar --model.sampler.max_new_tokens 2"
    piped("question;answer\n1 ?;1\n", f"test {model} --data.test stdin:csv --output result.json")
    assert json.loads(Path("result.json").read_text())["examples"][0]["input"] == {"question": "1 ?", "answer": "1"}
    with pytest.raises(SystemExit):
        piped('{"prompt": \n{"prompt": "1 ?"}\n', f"predict {model} --data.predict - --output out.jsonl")
    failed, answered = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert failed["error"].startswith("standard input, line 1: not valid JSON")
    assert answered["token_ids"]


def test_a_new_run_on_other_files_does_not_inherit_how_the_old_ones_were_read():
    Path("old.csv").write_text("a,b\ncafé,1\nthé,2\n", encoding="cp1252")
    reading = "--data.encoding cp1252 --data.fields '{prompt: a, answer: b}'"
    run(f"fit --config lab/ar.yaml --data.train old.csv {reading} --trainer.default_root_dir old")
    new = ["fit", "--ckpt_path", "old", "--trainer.default_root_dir", "new"]
    assert Parsed(new).settings.data.encoding == "cp1252"
    data = Parsed([*new, "--data.train", "train.jsonl"]).settings.data
    assert (data.encoding, data.fields) == (None, None)


def test_the_data_section_may_be_a_file_of_its_own():
    Path("data.yaml").write_text("train: train.jsonl\nbatch_size: 3\n")
    assert Parsed(["fit", "--config", "lab/ar.yaml", "--data", "data.yaml"]).data_module().batch_size == 3


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("own.txt", "Ann has 2 pens , buys 3 .\n" * 9),
        ("own.csv", "question,answer\nAnn has 2,#### 2\nAnn has 3,#### 3\n"),
        ("own.tsv", "question\tanswer\nAnn has 2\t#### 2\nAnn has 3\t#### 3\n"),
        ("own.json", '[{"text": "Ann has 2 pens", "source": "web"}, {"text": "Ann has 3 pens", "source": "web"}]'),
    ],
)
def test_a_training_file_is_never_read_as_a_setting(name, content):
    Path(name).write_text(content)
    Path("more.yaml").write_text(f"data: {{train: {name}}}")
    assert Parsed(["fit", "--config", "lab/ar.yaml", "--config", "more.yaml"]).settings.data.train == name
    run(f"fit --config lab/ar.yaml --data.train {name} --data.max_length 32 --trainer.max_steps 1")
    assert read_config(Path("runs/lab-ar/config.yaml"))["data"]["train"] == name


def test_a_config_whose_aliases_repeat_a_billion_times_is_refused():
    lines = ["a0: &a0 [x]", *(f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 10)}]" for i in range(9))]
    Path("a.yaml").write_text("\n".join(lines))
    with pytest.raises(UserError, match="aliases repeat too much"):
        read_config(Path("a.yaml"))


@pytest.mark.usefixtures("trained")
@pytest.mark.parametrize("flags", ["-", "- --raw", ""])
def test_20_megabytes_on_standard_input_are_refused_before_they_are_tokenised(flags, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("a" * 20_000_000))
    assert re.search(r"has 20,000,0\d\d characters", refused(f"generate runs/lab-ar {flags}", capsys))


@pytest.mark.usefixtures("trained")
@pytest.mark.parametrize("place", ["tools", "reasoning_content", "tool_calls"])
def test_20_megabytes_beside_a_rows_content_are_refused_too(place, capsys):
    huge = {"name": "f", "arguments": {"a": "a" * 20_000_000}}
    said = {"role": "assistant", "content": "a", place: huge["arguments"]["a"] if "reason" in place else [huge]}
    row = {"tools": said.pop("tools", None), "messages": [{"role": "user", "content": "q"}, said]}
    write_rows(Path("a.jsonl"), [row | {"messages": row["messages"] * 2}])
    for command in ("test --ckpt_path runs/lab-ar --data.test", "fit --config lab/ar.yaml --data.train"):
        assert re.search(r"line 1: .* characters", refused(f"{command} a.jsonl", capsys))
