"""`predict`, `test` and `validate` on several ranks give what one gives."""

import pytest

from tests.cli.lab import METHODS
from tests.ranks.worker import execute, job
from tests.tiny import read_rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("decoding")]

SEVERAL = "--trainer.devices 3 --trainer.accelerator cpu --trainer.enable_progress_bar false"
# Seeded sampling gives answers of different lengths. With one prompt, two ranks have none.
CASES = {
    "many": "--data.predict train.jsonl --data.limit 17 --data.batch_size 1",
    "batched": "--data.predict prompts.jsonl --config trainer/fsdp",
    "single": "--data.predict prompts.jsonl --data.limit 1",
    "replay": "--data.predict prompts.jsonl --data.replay true",
}


def commands(devices, suffix):
    found = {}
    for method in METHODS:
        model = f"--ckpt_path runs/lab-{method} {devices}"
        for case, flags in CASES.items():
            name = f"{method}-{case}-{suffix}"
            found[name] = [f"predict {flags} {model} --output {name}.jsonl"]
        found[f"{method}-test-{suffix}"] = [f"test {model}"]
    for method in ("ar", "dlm", "sigma", "dlite"):
        sharded = "--config trainer/fsdp" if suffix == "several" else ""
        found[f"{method}-validate-{suffix}"] = [f"validate --ckpt_path runs/lab-{method} {devices} {sharded}"]
    return found


@pytest.fixture(scope="module")
def reports(lab):
    alone = {name: [execute(name, *entry)] for name, entry in commands("--trainer.devices 1", "one").items()}
    lines = (lab / "ar-many-one.jsonl").read_text().splitlines(keepends=True)
    (lab / "resumed.jsonl").write_text("".join(lines[:4]) + lines[4][:30])
    (lab / "foreign.jsonl").write_text("notes\n")
    more = {
        name: [f"predict --ckpt_path runs/lab-ar {CASES['many']} {SEVERAL} --output {name}.jsonl"]
        for name in ("resumed", "foreign")
    }
    return alone | job(lab, commands(SEVERAL, "several") | more, count=3)


def answers(name):
    rows = read_rows(f"{name}.jsonl")
    return [(row["index"], row["input"], [turn["token_ids"] for turn in row.get("turns", [row])]) for row in rows]


def figures(report):
    lines = [line.split() for line in report[0]["output"].splitlines() if line.startswith(("test/", "val/"))]
    return {name: float(value) for name, value in lines if not any(x in name for x in ("second", "_ms", "time"))}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("method", METHODS)
def test_each_prompt_is_answered_once_and_in_order(reports, method, case):
    expected = answers(f"{method}-{case}-one")
    assert [index for index, *_ in expected] == list(range({"many": 17, "single": 1}.get(case, 5)))
    assert answers(f"{method}-{case}-several") == expected


def test_figures_are_those_of_one_rank(reports):
    names = [name for name in reports if name.endswith(("test-one", "validate-one"))]
    assert len(names) == 9
    for name in names:
        expected = figures(reports[name])
        assert expected
        assert figures(reports[name.removesuffix("one") + "several"]) == pytest.approx(expected, rel=1e-4, nan_ok=True)


def test_several_ranks_continue_a_file_that_one_began(reports):
    assert answers("resumed") == answers("ar-many-one")


def test_a_refusal_reaches_every_rank_and_is_printed_once(reports):
    assert [rank["status"] for rank in reports["foreign"]] == [2, 2, 2]
    assert ["is not from `predict`" in rank["output"] for rank in reports["foreign"]] == [True, False, False]
