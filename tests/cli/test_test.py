import json
import math
from pathlib import Path

import pytest
import scipy.stats
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lit_dlm
from tests.cli.lab import METHODS
from tests.cli.shell import figures_of, refused, run
from tests.tiny import read_rows, stock, write_rows

TEST = "test --ckpt_path runs/lab-ar --trainer.accelerator cpu"


def results(path):
    return json.loads(Path(path).read_text(), parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_reports_to_the_terminal_tensorboard_and_a_file(trained, method, capsys):
    run(f"test --ckpt_path runs/lab-{method}")
    [file] = Path(f"runs/lab-{method}/tests").glob("prompts-*/results.json")
    found, printed, logged = results(file), capsys.readouterr().out, EventAccumulator(str(file.parent)).Reload()
    own = {"ar": ["perplexity"], "dlite": ["perplexity", "drafter/tau"]}.get(method, ["perplexity_bound"])
    for name in ("accuracy", "tpf", "passes", "tokens_per_second", "first_token_ms", "cut_off", *own):
        assert f"test/{name} " in printed
        assert logged.Scalars(f"test/{name}")[0].value == pytest.approx(found["figures"][name])
    assert [example["input"] for example in found["examples"]] == read_rows("prompts.jsonl")


def test_perplexity_is_that_of_transformers_on_the_expected_answers(trained):
    model, nats, count = lit_dlm.load("runs/lab-ar", device="cpu"), 0.0, 0
    for row in read_rows("prompts.jsonl"):
        prompt, answer = model.codec.encode_prompt(row["question"]), model.tokenizer.encode(row["answer"])
        loss = stock(model)(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        nats, count = nats + loss.item() * len(answer), count + len(answer)
    assert figures_of(TEST.split())["test/perplexity"] == pytest.approx(math.exp(nats / count), rel=1e-4)


def test_samples_and_seeds_give_pass_at_k_repeats_and_errors(trained, capsys):
    sampler = "--model.sampler.temperature 100 --model.sampler.top_k 3 --model.sampler.max_new_tokens 1"
    model = lit_dlm.load("runs/lab-ar", device="cpu")
    rows = [{"question": f"Ann has {n} pens"} for n in range(8)]
    greedy = model.generate([row["question"] for row in rows], max_new_tokens=1)
    write_rows(Path("q.jsonl"), [{**row, "answer": best.text} for row, best in zip(rows, greedy, strict=True)])
    run(f"{TEST} {sampler} --data.test q.jsonl --data.samples 3 --seeds 3 --output r.json")
    found = results("r.json")
    by_seed = [[[a for a in e["answers"] if a["seed"] == seed] for e in found["examples"]] for seed in range(3)]
    expected = {
        "accuracy": lambda answers: sum(a["correct"] for a in answers) / 3,
        "pass@3": lambda answers: any(a["correct"] for a in answers),
        "repeated": lambda answers: (3 - len({a["text"] for a in answers})) / 2,
        "cut_off": lambda answers: sum(a["finish_reason"] == "length" for a in answers) / 3,
    }
    for name, of_example in expected.items():
        each = [sum(map(of_example, examples)) / 8 for examples in by_seed]
        assert found["figures"][name] == pytest.approx(sum(each) / 3)
        assert found["two_standard_errors"][name] == pytest.approx(2 * scipy.stats.sem(each))
    assert 0 < found["figures"]["pass@1"] < found["figures"]["pass@2"] < found["figures"]["pass@3"]
    assert " ± " in capsys.readouterr().out
    alone = model.generate([row["question"] for row in rows], temperature=100, top_k=3, max_new_tokens=1, seed=2)
    assert [answers[0]["text"] for answers in by_seed[2]] == [result.text for result in alone]


def test_another_result_is_not_overwritten_and_the_same_can_be_reused(trained, capsys):
    run(f"{TEST} --output r.json")
    before = Path("r.json").read_bytes()
    run(f"{TEST} --output r.json --reuse true")
    assert "another model, settings or data" in refused(f"{TEST} --output r.json --data.limit 2", capsys)
    assert "not a result of `test`" in refused(f"{TEST} --output train.jsonl", capsys)
    assert Path("r.json").read_bytes() == before


def test_compare_pairs_the_examples(trained, capsys):
    run(f"{TEST} --output a.json")
    run(f"{TEST} --output b.json --ckpt_path runs/lab-dlm --model.sampler.threshold 0")
    run(f"{TEST} --output c.json --data.test train.jsonl --data.limit 5")
    capsys.readouterr()
    run("compare a.json b.json")
    lines = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines() if line}
    tpf = results("b.json")["figures"]["tpf"]
    assert list(map(float, lines["tpf"][:3])) == pytest.approx([1, tpf, tpf - 1], abs=0.01)
    assert lines["tpf"][-1] == "*"
    assert "differ in example 1" in refused("compare a.json c.json", capsys)
    assert "no file" in refused("compare a.json d.json", capsys)


def test_a_stored_result_is_reused_only_under_the_same_source_code():
    command = "test --config lab/ar.yaml --output out.json --reuse true"
    run(command)
    stored = json.loads(Path("out.json").read_text())
    for code, tpf in ((stored["code"], 7), ("other", 1)):
        Path("out.json").write_text(json.dumps({**stored, "code": code, "figures": {"tpf": 7}}))
        assert figures_of(command.split())["test/tpf"] == tpf
