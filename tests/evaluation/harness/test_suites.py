import re
from dataclasses import replace
from pathlib import Path

import datasets
import pytest
from lm_eval.tasks import TaskManager

from lit_dlm import Autoregressive, UserError
from lit_dlm.config.files import read_config
from lit_dlm.evaluation.harness import HarnessLM, tasks
from lit_dlm.evaluation.harness.running import run_entry
from lit_dlm.evaluation.harness.suite import Entry, Suite
from lit_dlm.evaluation.harness.table import average
from tests.tiny import ROOT, tiny, write_rows

PATHS = [path for path in sorted((ROOT / "configs" / "suites").glob("*.yaml")) if not path.name.startswith("mteb")]
SUITES = {path.stem: Suite.from_config(read_config(path), path.name) for path in PATHS}


def metrics_of(config):
    """As the harness will name them. Of a grader that is a function, the index has the path."""
    if "aggregate_metric_list" in config:
        pairs = [(own["metric"], own.get("filter_list", "none")) for own in config["aggregate_metric_list"]]
        return {f"{name},{filters if isinstance(filters, str) else filters[0]}" for name, filters in pairs}
    names = [f"pass@{own['k'][0]}" if "k" in own else own["metric"].rpartition(".")[2] for own in config["metric_list"]]
    return {f"{name},{own['name']}" for name in names for own in config.get("filter_list", [{"name": "none"}])}


@pytest.mark.slow
def test_the_installed_harness_has_every_suites_tasks_and_metrics():
    index = TaskManager().task_index
    for suite in SUITES.values():
        for name, entry in suite.tasks.items():
            assert (name in index) == (entry.prompt is None), name
            assert not entry.is_graded or entry.metric in metrics_of(index[name].cfg), name


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_suite_says_whose_each_value_is(path):
    lines = [line for line in path.read_text().splitlines() if not re.match(r"\s*(#|(tasks|defaults|config):$)", line)]
    assert [line for line in lines if "  # paper" not in line and "  # ours" not in line] == []


def test_efficient_dlms_average_is_the_papers_formula():
    coding, math, mmlu, commonsense = 0.1, 0.3, 0.7, 0.9
    entries, results = SUITES["efficient_dlm"].tasks, {}
    for name, entry in entries.items():
        kinds = {"humaneval|mbpp": coding, "gsm8k|math": math, "mmlu": mmlu, "": commonsense}
        score = next(value for pattern, value in kinds.items() if re.search(pattern, name))
        figures = {"tpf": {coding: 2, math: 5}[score]} if score in (coding, math) else {}
        results[name] = {"metrics": {entry.metric: score}, "figures": figures}
    expected = {"score": (4 * coding + 2 * math + mmlu + 5 * commonsense) / 12, "tpf": (4 * 2 + 2 * 5) / 6}
    assert average(entries, results) == pytest.approx(expected)


def records_of(name, entry):
    lm = HarnessLM(tiny(Autoregressive, config={"max_position_embeddings": 512}).eval(), overlong=entry.overlong)
    result = run_entry(lm, entry, tasks.load(name, entry, run_code=False))
    return [record for part in result["parts"].values() for record in part["records"]]


@pytest.mark.parametrize(
    ("name", "row", "prompt"),
    [
        ("livecodebench", {"question_content": "Sort.", "starter_code": "def f():"}, "Sort.\n\ndef f():"),
        ("mt_bench", {"turns": ["First.", "Second."]}, "First."),
        ("mt_bench", {"prompt": ["First.", "Second."]}, "First."),
        ("alpaca", {"instruction": "Add.", "input": "1, 2"}, "Add.\n\n1, 2"),
    ],
)
def test_dlites_prompt_sets_read_their_rows(name, row, prompt):
    entry = replace(SUITES["dlite"].tasks[name], source=write_rows(Path("rows.jsonl"), [row]), max_new_tokens=2)
    [record] = records_of(name, entry)
    assert prompt in record["prompt_end"]
    assert record["metrics"] == {}


def test_longbench_is_answered_by_generation_with_its_middle_cut(monkeypatch):
    row = {"context": "Ann has 7 pens . " * 200, "question": "how many ?", "choices": list("1234"), "answer": 0}
    monkeypatch.setattr(datasets, "load_dataset", lambda **_: {"train": datasets.Dataset.from_list([row])})
    name = "longbench2_history_tasks"
    records = records_of(name, replace(SUITES["dlite"].tasks[name], max_new_tokens=2))
    assert len(records) == 2  # one for each of its tasks
    for record in records:
        assert record["prompt_end"].endswith("Let's think step by step.")
        assert record["tokens_cut"] > 0
        assert record["answers"][0]["generation"]["stats"]["prompt_tokens"] == 510


def test_shuffled_choices_are_graded_as_they_were_shown():
    row = {"Question": "?", "Correct Answer": "yes", **{f"Incorrect Answer {n}": f"no {n}" for n in (1, 2, 3)}}
    entry = Entry(source=write_rows(Path("rows.jsonl"), [row] * 8), max_new_tokens=1)
    for record in records_of("gpqa_diamond_cot_zeroshot", entry):
        assert f"{record['target']} yes" in record["prompt_end"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model": {}}, "is no suite"),
        ({"tasks": {"a": {"shot": 1}}}, "file, a: there is no setting 'shot'"),
        ({"tasks": {"a": {"shots": "8"}}}, "shots must be int"),
        ({"tasks": {"a": {"shots": True}}}, "shots must be int"),
        ({"tasks": {"a": None}, "defaults": {"limit": 0}}, "file, a: limit must be at least 1"),
        ({"tasks": {"a": {"prompt": "x"}}}, "need a source"),
    ],
)
def test_a_mistake_in_a_suite_is_named(config, message):
    with pytest.raises(UserError, match=message):
        Suite.from_config(config, "file")
