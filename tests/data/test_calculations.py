from types import SimpleNamespace

import datasets
import pytest
import yaml

from lit_dlm.data.readers.sources import open_source
from lit_dlm.errors import UserError
from lit_dlm.evaluation.outcomes import Outcome
from tests.tiny import ROOT

SPLITS = ("train", "val", "test")


def solution(a, steps=2, more=""):
    lines = [f"He has {a} * {b} = $<<{a}*{b}={a * b}>>{a * b} now.{more}" for b in range(2, 2 + steps)]
    return {"question": "How many?", "answer": "\n".join([*lines, "#### 1"])}


def rows_of(name):
    return [row.record for row in open_source(name).rows(as_prompts=False)]


def test_a_row_is_a_short_solution_without_its_annotations_and_those_as_the_answer(write):
    path = write([*(solution(a) for a in range(60)), solution(70, 1), solution(71, 5), solution(72, more="x" * 110)])
    made = {row["answer"]: row["question"] for split in SPLITS for row in rows_of(f"calculations:{split}:{path}")}
    assert made.keys() == {f"{a}*2={2 * a}\n{a}*3={3 * a}" for a in range(60)}
    assert made["7*2=14\n7*3=21"].endswith(".\n\nHe has 7 * 2 = $14 now.\nHe has 7 * 3 = $21 now.\n#### 1")


def test_no_answer_is_in_two_splits_even_of_other_files_and_wordings(write):
    one, other = (write([solution(a, more=more) for a in range(200)], f"{len(more)}.jsonl") for more in ("", " So."))
    train, val, test = (
        {row["answer"] for row in rows_of(f"calculations:{split}:{path}")}
        for split, path in zip(SPLITS, (one, other, other), strict=True)
    )
    assert len(train | val | test) == len(train) + len(val) + len(test) == 200
    assert len(train) > 4 * len(test) > 4 * len(val)


def test_the_whole_answer_is_graded(write, attached, monkeypatch):
    monkeypatch.setattr("lit_dlm.evaluation.outcomes.costs", lambda *_: {})
    path = write([solution(a) for a in range(60)])
    question = attached(test=f"calculations:test:{path}").prompts("test")[0]
    right, (first, last) = question.reference, question.reference.split()
    texts = [f"{right}\n", last, f"1{right}", f"{right}\n{last}", f"{last}\n{first}", right.replace("*", "")]
    assert Outcome.graded(question, [SimpleNamespace(text=text) for text in texts], 1).correct == [True] + [False] * 5


def test_it_is_made_from_the_hub_by_default_and_each_split_has_its_own_cache(attached, monkeypatch):
    def load_dataset(repo, config, split):
        assert (repo, config, split) == ("openai/gsm8k", "main", "train")
        return [solution(a) for a in range(60)]

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    counts = [len(attached(val=f"calculations:{split}").val_documents().lengths) for split in SPLITS]
    assert sum(counts) == 60


@pytest.mark.parametrize(
    ("split", "row", "cause"),
    [
        ("dev", solution(1), "write calculations:train, :val or :test"),
        ("train", {"text": "x"}, "line 1: the calculations task needs"),
        ("train", {"answer": "#### 1"}, "has no rows"),
    ],
)
def test_what_is_not_gsm8k_is_refused(split, row, cause, write):
    with pytest.raises(UserError, match=cause):
        rows_of(f"calculations:{split}:{write([row])}")


def test_the_control_has_the_start_data_optimiser_and_steps_of_the_conversion():
    paths = (ROOT / f"configs/small/calculations_{name}.yaml" for name in ("control", "block_dlm"))
    control, conversion = (yaml.safe_load(path.read_text()) for path in paths)
    assert control.pop("model")["init_args"].items() <= conversion.pop("model")["init_args"].items()
    assert control == conversion
