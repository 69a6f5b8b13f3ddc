import json
import sys
from collections import Counter
from pathlib import Path

import pytest
import yaml
from datasets import Dataset, DatasetDict
from filelock import FileLock

from lit_dlm import Autoregressive
from tests.cli.shell import assert_warns_only_of_other_code, refused, run
from tests.embeddings.small_tasks import FILES, PAIRS, SEARCH, expected_scores, local, sts_score
from tests.methods.every_method import METHODS
from tests.tiny import ROOT, tiny

SUITE = ROOT / "configs" / "suites" / "mteb_efficient_dlm.yaml"
MTEB = "mteb --ckpt_path model"
STS_ROWS = FILES["STSBenchmark"]["test"]


@pytest.fixture(autouse=True)
def saved(workspace, model):
    model.save("model")


def results():
    return json.loads(Path("mteb.json").read_text(), parse_constant=pytest.fail)


def test_the_suite_is_the_papers_fifteen_sets_in_six_categories(mteb):
    suite = yaml.safe_load(SUITE.read_text())
    filters = {"languages": suite["languages"], "eval_splits": suite["splits"], "exclusive_language_filter": True}
    tasks = [mteb.get_task(name, **filters) for name in suite["tasks"]]
    assert [task.metadata.name for task in tasks] == suite["tasks"]
    counts = {"Retrieval": 3, "Reranking": 2, "Clustering": 3, "PairClassification": 1, "Classification": 3, "STS": 3}
    assert Counter(task.metadata.type for task in tasks) == counts
    assert {subset for task in tasks for subset in task.hf_subsets} == {"default", "en", "en-en"}
    values = [line for line in SUITE.read_text().splitlines() if not line.startswith("#") and not line.endswith(":")]
    assert all("  # paper" in line or "  # ours" in line for line in values)


def test_each_kind_of_task_scores_as_defined_and_categories_weigh_equally(model, capsys):
    run(f"{MTEB} {local(*FILES)} --batch_size 5 --config {SUITE}")
    expected, stored = expected_scores(model), results()
    assert {name: entry["score"] for name, entry in stored["tasks"].items()} == pytest.approx(expected, abs=1e-4)
    sts = (expected["STSBenchmark"] + expected["STS17"]) / 2
    overall = (sum(expected.values()) - sts) / 6
    assert stored["means"][0]["overall"] == pytest.approx(overall, abs=1e-4)
    assert stored["encoder"]["max_length"] == 512
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [
        "STSBenchmark",
        f"{100 * expected['STSBenchmark']:.2f}",
        "cosine_spearman",
        "24",
        "0",
        "0",
        "local",
    ] in lines
    assert ["STS", f"{100 * sts:.2f}"] in lines
    assert float(lines[-1][-1]) == pytest.approx(100 * overall, abs=0.01)


@pytest.mark.parametrize("name", ["block_dlm", "sigma"])
def test_a_saved_diffusion_model_runs(name, tmp_path):
    model = METHODS[name](tmp_path)
    model.save(name)
    run(f"mteb --ckpt_path {name} {local('STSBenchmark')}")
    assert results()["tasks"]["STSBenchmark"]["score"] == pytest.approx(sts_score(model, causal=name == "sigma"))


def test_cut_and_empty_texts_reach_the_terminal_and_the_file(capsys):
    rows = [*STS_ROWS, {"sentence1": "", "sentence2": "so " * 200, "score": "2.5"}]
    run(f"{MTEB} {local('STSBenchmark', test=rows)} --max_length 100")
    entry, printed = results()["tasks"]["STSBenchmark"], capsys.readouterr()
    assert (entry["texts"], entry["truncated"], entry["empty"]) == (26, 1, 1)
    assert printed.out.splitlines()[1].split()[3:6] == ["26", "1", "1"]
    assert "cut to 100 tokens" in printed.err


def test_a_failed_download_keeps_finished_tasks_and_they_do_not_run_again(model, mteb, monkeypatch, capsys):
    def unreachable(self, **_):
        raise ConnectionError("no route")

    def reachable(self, **_):
        self.dataset, self.data_loaded = DatasetDict(test=Dataset.from_list(STS_ROWS)), True

    command, hub_task = f"{MTEB} {local('SciFact')} --tasks SciFact,SICK-R", type(mteb.get_task("SICK-R"))
    monkeypatch.setattr(hub_task, "load_data", unreachable)
    assert "SICK-R cannot be loaded (no route)" in refused(command, capsys)
    assert (list(results()["tasks"]), results()["means"]) == (["SciFact"], [])
    monkeypatch.setattr(hub_task, "load_data", reachable)
    run(command)
    assert "Running SciFact" not in capsys.readouterr().err
    whole = results()
    assert whole["tasks"]["SICK-R"]["score"] == pytest.approx(sts_score(model))
    monkeypatch.setattr(Autoregressive, "embed", None)
    run(command)
    assert results() == whole
    run(f"{MTEB} --tasks SICK-R")
    assert results()["means"][:-1] == whole["means"]


def test_a_result_is_never_replaced_by_another(capsys):
    command = f"{MTEB} {local('STSBenchmark')}"
    run(command)
    first = Path("mteb.json").read_bytes()
    assert "other settings" in refused(f"{command} --max_length 4", capsys)
    assert "with the data local:" in refused(f"{MTEB} --tasks STSBenchmark", capsys)
    assert "with the data local:" in refused(f"{MTEB} {local('STSBenchmark', test=STS_ROWS[1:])}", capsys)
    tiny(Autoregressive, config={"initializer_range": 0.2}).save("model")
    assert "another model" in refused(f"{MTEB} {local('STSBenchmark')}", capsys)
    with FileLock(".mteb.json.lock"):
        assert "Another process" in refused(command, capsys)
    assert Path("mteb.json").read_bytes() == first
    Path("notes.json").write_text("mine")
    assert "not a result of this command" in refused(f"{command} --output notes.json", capsys)
    assert Path("notes.json").read_text() == "mine"


def test_queries_and_judgements_that_cannot_count_are_reported(capsys):
    run(f"{MTEB} {local('SciFact', qrels=[*SEARCH['qrels'][1:], {'query-id': 1, 'corpus-id': 'x', 'score': 1}])}")
    messages = capsys.readouterr().err
    assert "1 of 5 queries have no row in qrels" in messages
    assert "1 rows of qrels name a document outside the corpus" in messages


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "no tasks"),
        ("--tasks SciFacts", "Did you mean: 'SciFact'"),
        ("--tasks CIFAR10", "text only"),
        ("--tasks CQADupstackRetrieval", "CQADupstackAndroidRetrieval"),
        ("--tasks SciFact --languages deu", "No subsets"),
        ("--tasks SciFact --batch_size 0", "at least 1"),
        ("--tasks SciFact --max_length 0", "from 1 to"),
        ("--tasks SciFact --device abacus", "no device abacus"),
        ("--tasks SciFact --output model", "is a folder"),
        ("--tasks SciFact --local SciFact", "TASK=FOLDER"),
        ("--tasks SciFact --local ArguAna=x", "not among the tasks"),
        ("--tasks SciFact --local SciFact=x", "no such folder"),
        ("--tasks SciFact --local SciFact=model", "corpus.jsonl"),
        ("--tasks STS17 --local STS17=model", "--languages"),
        ("--config missing", "no config file"),
    ],
)
def test_a_bad_setting_is_named(flags, cause, capsys):
    assert cause in refused(f"{MTEB} {flags}", capsys)


@pytest.mark.filterwarnings("ignore:An input array is constant")
@pytest.mark.parametrize(
    ("name", "files", "cause"),
    [
        ("STSBenchmark", {"test": [STS_ROWS[0], PAIRS[1]]}, "line 2: there is no field 'score'"),
        ("STSBenchmark", {"test": [{**PAIRS[0], "score": "high"}]}, "line 1: score must be a number"),
        ("STSBenchmark", {"test": [{**STS_ROWS[0], "sentence1": None}]}, "line 1: sentence1 must be text"),
        ("STSBenchmark", {"test": []}, "no rows"),
        ("STSBenchmark", {"test": [{**pair, "score": 1} for pair in PAIRS]}, "all equal"),
        ("SciFact", {"corpus": SEARCH["corpus"] * 2}, "line 15: the id 'd0' is there twice"),
        ("SciFact", {"queries": SEARCH["queries"][1:]}, "line 1: there is no id '0' in queries"),
        ("SciDocsRR", {"top_ranked": FILES["SciDocsRR"]["top_ranked"][1:]}, "no row for the query '0'"),
        ("TwentyNewsgroupsClustering", {"test": [{"sentences": ["a", "b"], "labels": [1]}]}, "one label for each"),
    ],
)
def test_a_bad_file_is_named(name, files, cause, capsys):
    assert cause in refused(f"{MTEB} {local(name, **files)}", capsys)
    assert not Path("mteb.json").exists()


def test_a_windows_file_scores_as_the_clean_one_with_the_flag_that_its_error_names(capsys):
    rows = [{**row, "sentence1": f"{row['sentence1']} café"} for row in STS_ROWS]
    command = f"{MTEB} {local('STSBenchmark', test=rows)}"
    run(f"{command} --output clean.json")
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    Path("STSBenchmark/test.jsonl").write_text("\n".join(lines), encoding="cp1252")
    assert "--data.encoding cp1252" in refused(command, capsys)
    run(f"{command} --data.encoding cp1252")
    clean = json.loads(Path("clean.json").read_text())["tasks"]["STSBenchmark"]
    assert all(results()["tasks"]["STSBenchmark"][key] == clean[key] for key in ("score", "data"))


def test_a_config_may_give_one_name_in_place_of_a_list(capsys):
    Path("one.yaml").write_text("tasks: SciFact\nlocal: SciFact=nowhere\n")
    assert "nowhere: no such folder, for the files of SciFact" in refused(f"{MTEB} --config one.yaml", capsys)


def test_without_the_extra_one_line_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "lit_dlm.evaluation.mteb_encoder", raising=False)
    monkeypatch.setitem(sys.modules, "mteb.models.abs_encoder", None)
    assert "pip install -e '.[mteb]'" in refused(f"{MTEB} --tasks SciFact", capsys)


def test_scores_of_other_source_code_are_kept_with_a_warning(capsys, monkeypatch):
    assert_warns_only_of_other_code(f"{MTEB} {local('STSBenchmark')}", "mteb.json", capsys, monkeypatch)
