"""The harness's code tasks, graded by our runner."""

import gzip
import json
from dataclasses import replace

import pytest

from lit_dlm import Autoregressive, UserError
from lit_dlm.evaluation.harness import HarnessLM, running_code, tasks
from lit_dlm.evaluation.harness.running import run_entry
from lit_dlm.evaluation.harness.suite import Entry
from tests.tiny import SHARED_DATA, tiny, write_rows

PROBLEM = {"prompt": "def double(x):\n", "entry_point": "double", "test": "def check(f):\n    assert f(2) == 4\n"}
RIGHT, WRONG = "    return 2 * x\n", "    return x\n"


class Scripted(HarnessLM):
    """Decodes as ever, and then hands the harness these answers."""

    def __init__(self, texts):
        super().__init__(tiny(Autoregressive).eval(), overlong="cut_start")
        self.texts = texts

    def generate_until(self, requests):
        super().generate_until([replace(own, arguments=("Ann", {"max_gen_toks": 1})) for own in requests])
        return self.texts


def graded(name, source, texts, config=None, **limits):
    entry = Entry(source=str(source), config=config)
    with running_code(**limits) as outcomes:
        loaded = tasks.load(name, entry, run_code=True)
        outcomes.clear()
        return run_entry(Scripted(texts), entry, loaded), outcomes


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the shared data")
def test_humanevals_canonical_solutions_all_pass():
    source = SHARED_DATA / "humaneval.jsonl.gz"
    solutions = [json.loads(line)["canonical_solution"] for line in gzip.decompress(source.read_bytes()).splitlines()]
    result, outcomes = graded("humaneval", source, solutions)
    assert (result["metrics"]["pass@1,create_test"], outcomes) == (1, {"passed": 164})


@pytest.mark.slow
def test_an_endless_loop_and_a_memory_hog_score_nothing(tmp_path):
    hog = "    held = []\n    while True:\n        held.append(bytearray(2**24))\n"
    texts = ["    while True:\n        pass\n", hog, WRONG, RIGHT]
    source = write_rows(tmp_path / "rows.jsonl", [PROBLEM] * 4)
    result, outcomes = graded("humaneval", source, texts, seconds=2, memory_gb=0.1)
    records = result["parts"]["humaneval"]["records"]
    assert [record["metrics"]["pass@1,create_test"] for record in records] == [0, 0, 0, 1]
    assert outcomes == {"timed_out": 1, "out_of_memory": 1, "failed": 1, "passed": 1}


def test_pass_at_k_is_the_share_of_subsets_with_a_pass(tmp_path):
    source = write_rows(tmp_path / "rows.jsonl", [PROBLEM])
    result, _ = graded("humaneval_64", source, [RIGHT, WRONG, WRONG, RIGHT], {"repeats": 4})
    assert result["metrics"] == {"pass@2,create_test": pytest.approx(5 / 6)}  # one pair of six is wrong twice


def test_mbpp_keeps_its_own_shots_on_a_local_file(tmp_path):
    row = {"text": "Double it.", "test_list": [f"assert double({x}) == {2 * x}" for x in range(3)]}
    source = write_rows(tmp_path / "rows.jsonl", [row] * 2)
    result, _ = graded("mbpp", source, [PROBLEM["prompt"] + body for body in (RIGHT, WRONG)])
    assert result["metrics"]["pass_at_1,none"] == 0.5
    assert result["parts"]["mbpp"]["records"][0]["prompt_end"].count("[DONE]") == 3


def test_code_runs_only_when_allowed_and_only_in_our_runner(tmp_path):
    entry = Entry(source=write_rows(tmp_path / "rows.jsonl", [PROBLEM]))
    with running_code():
        with pytest.raises(UserError, match="--run_code"):
            tasks.load("humaneval", entry, run_code=False)
        with pytest.raises(UserError, match="in its own way"):
            tasks.load("humaneval", replace(entry, config={"metric_list": [{"metric": "acc"}]}), run_code=True)
        loaded = tasks.load("humaneval", entry, run_code=True)
    with pytest.raises(UserError, match="only inside"):
        run_entry(Scripted([RIGHT]), entry, loaded)
