import json
import sys
from pathlib import Path

import datasets
import pytest
import yaml

import lit_dlm
from tests.cli.shell import assert_warns_only_of_other_code, refused, run
from tests.methods.every_method import decoder
from tests.tiny import write_rows

SUMS = [{"question": f"Ann has {n} pens , buys 1 .", "answer": f"#### {n + 1}"} for n in range(3)]
CHOICES = [
    {"question": "how many ?", "choices": {"text": ["1", "2"], "label": ["A", "B"]}, "answerKey": k} for k in "AB"
]
GSM8K = "harness --ckpt_path model --tasks gsm8k --source gsm8k=sums.jsonl --shots 0 --model.sampler.max_new_tokens 4"


@pytest.fixture(autouse=True)
def files(small_index, tmp_path):
    decoder("block_dlm", tmp_path).save("model")
    write_rows(Path("sums.jsonl"), SUMS)
    write_rows(Path("choices.jsonl"), CHOICES)
    suite = {
        "gsm8k": {"source": "sums.jsonl", "shots": 0, "max_new_tokens": 4, "metric": "exact_match,strict-match"},
        "arc_easy": {"source": "choices.jsonl", "metric": "acc,none"},
    }
    Path("suite.yaml").write_text(yaml.safe_dump({"tasks": suite}, sort_keys=False))


def stored(path="out.json"):
    return json.loads(Path(path).read_text())


def test_a_suite_gives_accuracy_and_speed_on_the_terminal_and_in_records(capsys):
    run("harness --ckpt_path model --suite suite.yaml --model.sampler.threshold 0 --draws 2 --output out.json")
    result, lines = stored(), capsys.readouterr().out.splitlines()
    model = lit_dlm.load("model")
    prompts = [model.codec.encode_text(f"Question: {row['question']}\nAnswer:", special_tokens=True) for row in SUMS]
    answers = model.generate(prompts, max_new_tokens=4, threshold=0)
    records = result["tasks"]["gsm8k"]["parts"]["gsm8k"]["records"]
    assert [record["responses"] for record in records] == [[answer.text] for answer in answers]
    tpf = sum(answer.stats.new_tokens for answer in answers) / sum(answer.stats.forwards for answer in answers)
    assert result["tasks"]["gsm8k"]["figures"]["tpf"] == pytest.approx(tpf)
    assert result["settings"]["scoring"] == {"draws": 2, "seed": 0}
    # A random model gets no sum right, and one of two questions that differ only in their answer.
    assert result["average"]["score"] == 0.25
    assert lines[0].split()[6:8] == ["TPF", "tokens/s"]
    assert lines[1].split()[:6] == ["gsm8k", "exact_match,strict-match", "3", "0.0000", "0.0000", f"{tpf:.2f}"]
    assert lines[3].split()[:4] == ["average", "of", "2", "0.2500"]


def test_a_drafter_is_set_against_its_target(tmp_path, capsys):
    decoder("dlite", tmp_path).save("drafter")
    run(f"{GSM8K.replace(' model ', ' drafter ')} --chat true --limit 2")
    assert "speed-up" in capsys.readouterr().out
    [path] = Path("runs/harness").glob("gsm8k-*.json")
    result = stored(path)["tasks"]["gsm8k"]
    answers = [record["answers"][0] for record in result["parts"]["gsm8k"]["records"]]
    assert len(answers) == 2
    assert [answer["target"]["generation"]["stats"]["tpf"] for answer in answers] == [1, 1]
    seconds = sum(answer["target"]["seconds"] for answer in answers) / sum(answer["seconds"] for answer in answers)
    assert result["figures"]["speed_up"] == pytest.approx(seconds)


def test_the_command_line_beats_a_tasks_sampling_and_shots_come_from_their_source():
    Path("shots.csv").write_text("question,answer\nso é,#### 19\n", encoding="cp1252")
    shots = "--shots 1 --fewshot_source gsm8k=shots.csv --data.encoding cp1252"
    run(f"{GSM8K} --model.sampler.temperature=0.5 {shots} --output out.json")
    part = stored()["tasks"]["gsm8k"]["parts"]["gsm8k"]
    assert part["sampler"]["init_args"]["temperature"] == 0.5
    assert part["records"][0]["prompt_end"].startswith("Question: so é\nAnswer: #### 19\n\nQuestion: Ann has 0")


def test_the_same_command_continues_a_file_and_another_never_overwrites_it(capsys):
    command = "harness --ckpt_path model --suite suite.yaml --draws 2 --output out.json"
    run(command)
    whole = stored()
    Path("out.json").write_text(json.dumps({**whole, "tasks": {"gsm8k": whole["tasks"]["gsm8k"]}}))
    run(command)
    assert stored() == whole  # with the first task's times
    for change, cause in (
        ("--model.sampler.threshold 0.5", "sampler"),
        ("--draws 3", "scoring"),
        ("--limit 1", "task"),
    ):
        assert cause in refused(f"{command} {change}", capsys)
    assert "not a result" in refused(f"{command} --output sums.jsonl", capsys)
    write_rows(Path("sums.jsonl"), SUMS[:2])
    assert "differs in task gsm8k" in refused(command, capsys)
    assert stored() == whole


def test_a_group_has_one_row_and_a_tag_one_for_each_task(monkeypatch, capsys):
    rows = [{"context": "Ann", "question": "?", "choices": list("1234"), "answer": gold} for gold in range(4)]
    monkeypatch.setattr(datasets, "load_dataset", lambda **_: {"train": datasets.Dataset.from_list(rows)})
    run("harness --ckpt_path model --tasks longbench2_history,longbench2_structured_tasks --draws 1")
    assert [line.split()[:4] for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["longbench2_history", "acc", "8", "0.2500"],
        ["longbench2_graph", "acc", "4", "0.2500"],
        ["longbench2_table", "acc", "4", "0.2500"],
    ]


def test_a_task_file_of_the_harness_can_be_named(capsys):
    task = {"task": "mine", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"}
    Path("mine.yaml").write_text(yaml.safe_dump(task))
    run("harness --ckpt_path model --tasks mine.yaml --source mine.yaml=sums.jsonl --draws 2")
    assert "bits_per_byte" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("harness --ckpt_path model", "--tasks or --suite"),
        ("harness --ckpt_path model --tasks gsm9k", "Close to it: gsm8k"),
        ("harness --ckpt_path model --suite sigma_base --tasks piqa", "piqa is not among the tasks"),
        ("harness --ckpt_path model --tasks ai2_arc --source ai2_arc=choices.jsonl", "not a single task"),
        (f"{GSM8K} --source gsm8k=absent.jsonl", "no such file"),
        (f"{GSM8K} --source gsm8k=choices.jsonl", "'answer' is undefined"),
        (f"{GSM8K} --source gsm8k=ragged.jsonl", "line 2: its fields differ from the first row's in answer"),
        (f"{GSM8K} --shots 2", "give a fewshot_source"),
        (f"{GSM8K} --data.test sums.jsonl", "--source"),
        (f"{GSM8K} --seeds 3", "Unknown argument --seeds"),
        (f"{GSM8K} --limit 0", "limit must be at least 1"),
    ],
)
def test_a_mistake_gets_one_line_and_no_file(command, cause, capsys):
    write_rows(Path("ragged.jsonl"), [SUMS[0], {"question": "?"}])
    assert cause in refused(f"{command} --output out.json", capsys)
    assert not Path("out.json").exists()


def test_without_the_extra_one_line_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    monkeypatch.delitem(sys.modules, "lit_dlm.evaluation.harness")
    assert "pip install" in refused(GSM8K, capsys)


def test_results_of_other_source_code_are_kept_with_a_warning(capsys, monkeypatch):
    assert_warns_only_of_other_code(f"{GSM8K} --output out.json", "out.json", capsys, monkeypatch)
