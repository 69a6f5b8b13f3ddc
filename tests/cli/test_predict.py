import json
import shutil
import subprocess
import sys
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import pytest

import lit_dlm
from lit_dlm.config.parsed import Parsed
from lit_dlm.runs.setting_up import set_up
from tests.cli.shell import assert_warns_only_of_other_code, curve, figures_of, refused, run, suggested
from tests.tiny import ROOT, read_rows, write_rows

PREDICT = "predict --ckpt_path runs/lab-dlm --data.predict prompts.jsonl --trainer.accelerator cpu"

pytestmark = pytest.mark.usefixtures("trained")


def answers(path):
    return [(row["index"], row["token_ids"]) for row in read_rows(path)]


def test_each_line_has_its_input_and_what_generate_gives():
    run(f"{PREDICT} --output out/a.jsonl --data.batch_size 2")
    inputs, rows = read_rows("prompts.jsonl"), read_rows("out/a.jsonl")
    expected = lit_dlm.load("runs/lab-dlm", device="cpu").generate([row["question"] for row in inputs])
    assert [(row["index"], row["input"]) for row in rows] == list(enumerate(inputs))
    for row, result in zip(rows, expected, strict=True):
        assert (row["text"], row["token_ids"], row["finish_reason"]) == (
            result.text,
            result.token_ids,
            result.finish_reason,
        )
        assert row["stats"]["new_tokens"] == len(row["token_ids"])


def test_a_file_that_was_cut_in_a_line_is_continued_with_the_same_samples():
    command = f"{PREDICT} --model.sampler.temperature 1"
    run(f"{command} --output whole.jsonl")
    lines = Path("whole.jsonl").read_bytes().splitlines(keepends=True)
    for cut_at in (0, 5, 40, -1):
        Path("cut.jsonl").write_bytes(b"".join(lines[:2]) + lines[2][:cut_at])
        run(f"{command} --output cut.jsonl")
        assert answers("cut.jsonl") == answers("whole.jsonl"), cut_at
        assert Path("cut.jsonl").read_bytes().startswith(b"".join(lines[:2])), cut_at


def test_another_result_is_never_overwritten(capsys):
    run(f"{PREDICT} --output out.jsonl")
    write_rows(Path("other.jsonl"), [{"prompt": "x"}])
    Path("notes.txt").write_text("no newline")
    before = {path: path.read_bytes() for path in map(Path, ("out.jsonl", "train.jsonl", "notes.txt"))}
    run(f"{PREDICT} --output out.jsonl")
    assert "other" in refused(f"{PREDICT} --output out.jsonl --model.sampler.threshold 0.1", capsys)
    assert "another model" in refused(f"{PREDICT} --output out.jsonl --ckpt_path runs/lab-ar", capsys)
    assert "another prompt" in refused(f"{PREDICT} --output out.jsonl --data.predict other.jsonl", capsys)
    for name in ("train.jsonl", "notes.txt"):
        assert "not from `predict`" in refused(f"{PREDICT} --output {name}", capsys)
    assert before == {path: path.read_bytes() for path in before}


def test_flags_beat_the_config_which_beats_the_checkpoint():
    Path("longer.yaml").write_text("model: {init_args: {sampler: {init_args: {max_new_tokens: 9, top_k: 7}}}}")
    for name in ("runs/lab-dlm", "runs/lab-dlm/model", "runs/lab-dlm/checkpoints/last.ckpt"):
        model = set_up(
            Parsed(["test", "--model.sampler.top_k=3", "--config", "longer.yaml", "--ckpt_path", name])
        ).model
        assert (model.sampler.top_k, model.sampler.max_new_tokens, model.block_size) == (3, 9, 4)


def test_with_the_training_config_the_weights_are_still_the_checkpoints():
    run(f"{PREDICT} --output a.jsonl")
    run(f"{PREDICT} --output b.jsonl --config lab/dlm.yaml")
    assert read_rows("a.jsonl")[0]["fingerprint"] == read_rows("b.jsonl")[0]["fingerprint"]


def test_the_acceptance_rule_is_chosen_by_class():
    run(f"{PREDICT} --model.sampler FixedCountSampler --model.sampler.max_new_tokens 1")
    assert [row["stats"]["forwards"] for row in read_rows("predictions.jsonl")] == [1] * 5


def test_test_counts_the_right_answers_and_the_passes():
    run(f"{PREDICT} --model.sampler.threshold 0")
    rows = read_rows("predictions.jsonl")
    references = [rows[0]["text"], "wrong", rows[2]["text"], "wrong", "wrong"]
    write_rows(
        Path("graded.jsonl"), [{**row["input"], "answer": text} for row, text in zip(rows, references, strict=True)]
    )
    figures = figures_of(
        ["test", "--ckpt_path=runs/lab-dlm", "--data.test=graded.jsonl", "--model.sampler.threshold=0"]
    )
    assert figures["test/accuracy"] == pytest.approx(0.4)
    write_rows(
        Path("patterns.jsonl"), [{**rows[0]["input"], "answer_pattern": pattern} for pattern in ("(?s).*", "no")]
    )
    assert figures_of(["test", "--ckpt_path=runs/lab-dlm", "--data.test=patterns.jsonl"])["test/accuracy"] == 0.5
    tokens, passes = sum(len(row["token_ids"]) for row in rows), sum(row["stats"]["passes"]["decode"] for row in rows)
    assert figures["test/tpf"] == pytest.approx(tokens / passes)


def test_validate_gives_the_bound_that_training_logged_at_any_batch_size():
    figures = figures_of(["validate", "--ckpt_path=runs/lab-dlm", "--data.batch_size=1", "--seed_everything=5"])
    assert figures["val/bound"] == pytest.approx(curve("runs/lab-dlm", "val/bound")[4], rel=1e-5)


def test_a_bad_prompt_gets_an_error_record_and_is_answered_once_it_is_mended(capsys):
    rows = [{"prompt": "a"}, {"prompt": "a" * 9000}, {"prompt": "b"}, {"title": "\x1b[2J"}, {"prompt": "c"}]
    command = f"{PREDICT} --data.predict {write_rows(Path('some.jsonl'), rows)}"
    for _ in range(2):
        message = refused(command, capsys)
        assert all(part in message for part in ("2 of the 5 prompts failed", "line 2", "context of 8,192"))
        assert ["error" in row for row in read_rows("predictions.jsonl")] == [False, True, False, True, False]
    before = read_rows("predictions.jsonl")
    assert "line 2" in refused("test --ckpt_path runs/lab-dlm --data.test some.jsonl", capsys)

    write_rows(Path("some.jsonl"), [rows[0], {"prompt": "d"}, rows[2], {"prompt": "e"}, rows[4], {"prompt": "f"}])
    run(command)
    run(f"{command} --output fresh.jsonl")
    assert answers("predictions.jsonl") == answers("fresh.jsonl")
    assert read_rows("predictions.jsonl")[::2] == before[::2]


def test_a_stored_class_from_elsewhere_needs_trust(capsys, monkeypatch):
    Path("my_rule.py").write_text(
        "from dataclasses import dataclass\nfrom lit_dlm.methods.block_dlm import BlockSampler\n"
        "@dataclass(frozen=True)\nclass All(BlockSampler):\n    def accept(self, confidence): return confidence >= 0\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    description = Path("runs/lab-dlm/model/lit_dlm.json")
    stored = json.loads(description.read_text())
    stored["method"]["init_args"]["sampler"] = {"class_path": "my_rule.All", "init_args": {"max_new_tokens": 1}}
    description.write_text(json.dumps(stored))
    assert "my_rule.All" in refused(PREDICT, capsys)
    with pytest.raises(lit_dlm.UserError, match="trust_classes"):
        lit_dlm.load("runs/lab-dlm")
    assert "my_rule" not in sys.modules
    run(f"{PREDICT} --trust_classes true")
    assert read_rows("predictions.jsonl")[0]["stats"]["forwards"] == 1


@pytest.mark.parametrize(
    ("key", "value"), [("sampler", "my_other_rule.All"), ("masking", "rule.json"), ("tools", "x.yaml")]
)
def test_so_does_a_name_that_the_parser_would_follow(key, value, capsys):
    description = Path("runs/lab-dlm/model/lit_dlm.json")
    stored = json.loads(description.read_text())
    stored["method"]["init_args"][key] = value
    description.write_text(json.dumps(stored))
    assert "--trust_classes true" in refused(PREDICT, capsys)


def test_so_does_an_import_path_among_a_runs_trainer_settings(capsys):
    config = Path("runs/lab-dlm/config.yaml")
    config.write_text(config.read_text().replace("callbacks: null", "callbacks: [my_other_rule.Hook]"))
    assert "names my_other_rule.Hook" in refused("fit --ckpt_path runs/lab-dlm", capsys)


@pytest.mark.slow
def test_it_all_works_without_triton_or_one_dnn():
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch; torch.backends.mkldnn.enabled = False\n"
        "from lit_dlm.cli import main\n"
        "main('fit --config lab/dlm.yaml --trainer.default_root_dir mac'.split())\n"
        f"main('{PREDICT} --ckpt_path mac'.split())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    assert len(read_rows("predictions.jsonl")) == 5


@pytest.mark.slow
def test_the_demo_writes_a_row_for_each_setting(capsys):
    plan = {
        "test": {"data.batch_size": 1},
        "runs": [
            {"config": "lab/ar.yaml", "settings": {"greedy": {}}},
            {"config": "lab/dlm.yaml", "settings": {"all": {"model.sampler.threshold": 0}}},
        ],
    }
    shutil.rmtree("runs/lab-dlm")
    Path("plan.yaml").write_text(json.dumps(plan))
    run("demo --config plan.yaml")
    ar, dlm = json.loads(Path("runs/demo/results.json").read_text())
    assert list(ar) == ["method", "setting", "accuracy", "tpf", "tokens_per_second"]
    assert (ar["method"], ar["setting"], ar["tpf"], dlm["method"]) == ("autoregressive", "greedy", 1, "block_dlm")
    assert dlm["tpf"] > 1
    output, errors = capsys.readouterr()
    assert "On 5 unseen problems" in output
    run(suggested(errors))


def test_main_py_exits_with_one_line():
    done = subprocess.run([sys.executable, ROOT / "main.py", "train"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def test_answers_of_other_source_code_are_kept_with_a_warning(capsys, monkeypatch):
    assert_warns_only_of_other_code(f"{PREDICT} --output out.jsonl", "out.jsonl", capsys, monkeypatch)


def test_a_file_is_continued_on_a_later_day_under_a_template_that_prints_the_date(monkeypatch):
    template = Path("runs/lab-dlm/model/chat_template.jinja")
    template.write_text("{{ strftime_now('%Y') }}" + template.read_text())

    def predict_in(year, output):
        monkeypatch.setattr("lit_dlm.data.module.date", SimpleNamespace(today=lambda: date(year, 1, 1)))
        run(f"{PREDICT} --output {output}")
        return [(row["date"], row["prompt_token_ids"]) for row in read_rows(output)]

    whole = predict_in(2001, "a.jsonl")
    Path("a.jsonl").write_text(Path("a.jsonl").read_text().splitlines(keepends=True)[0])
    assert predict_in(2002, "a.jsonl") == whole
    assert predict_in(2002, "b.jsonl")[0][1] != whole[0][1]
