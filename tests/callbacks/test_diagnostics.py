import json
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from tensorboard.plugins.projector.projector_plugin import _read_tensor_tsv_file

import lit_dlm
from lit_dlm import BlockDLM, DataModule
from lit_dlm.callbacks.problems import Problems
from lit_dlm.callbacks.projector import write_projector
from lit_dlm.config.parsed import Parsed
from lit_dlm.engine.session import Session
from lit_dlm.methods.block_dlm import Bidirectional, CleanPrefix, FixedCountSampler
from lit_dlm.runs.setting_up import set_up
from tests.callbacks.runs import assert_same_weights, command, figures_in, last_values
from tests.cli.shell import events, run, weights
from tests.ranks.worker import execute, job
from tests.tiny import chat, documents, random_tokens, tiny, whole_batch, write_rows

OF_BLOCKS = [("Frontier", {"decode": {"threshold": [0, 1]}}), ("BlockPositions", {}), ("WeightDrift", {})]


def assert_drift_is_that_of_the_files(folder):
    start, end, expected = weights("runs/lab-ar"), weights(folder), {}
    for layer in range(2):
        for part, inside in (("attention", "self_attn"), ("mlp", "mlp")):
            names = [name for name in start if f".{layer}.{inside}." in name and "_proj" in name]
            changes = torch.cat([(end[name] - start[name]).flatten() for name in names])
            expected[f"{part}/layer={layer}"] = float(changes.abs().mean())
    assert last_values(folder, "weight_drift/") == pytest.approx(expected, rel=1e-3)


def test_diagnostics_join_a_run_that_resumes_and_leave_its_weights_alone(lab):
    flags = "--trainer.val_check_interval 3"
    run(command("dlm", "plain", flags=flags))
    assert execute("joined", command("dlm", "joined", flags=flags), "signalled 15 2")["status"] == 143
    run(command("dlm", "joined", *OF_BLOCKS, flags=flags))
    assert_same_weights("plain", "joined")
    assert_drift_is_that_of_the_files("joined")
    assert last_values("joined", "frontier/").keys() >= {"accuracy/threshold=0", "tpf/threshold=1"}
    assert last_values("joined", "block_position/loss/").keys() <= {f"position={i}" for i in range(1, 5)}
    assert set(events("joined").Tags()["images"]) == {
        "frontier/threshold",
        "block_position/figure",
        "weight_drift/figure",
    }


def test_the_geometry_schedule_and_adapters_drift_are_those_of_the_saved_model(lab):
    diagnostics = [("EmbeddingGeometry", {}), ("NoiseSchedule", {}), ("WeightDrift", {})]
    run(command("sigma", "geometry", *diagnostics, flags="--model.lora.rank 2 --model.lora.alpha 6"))
    assert_drift_is_that_of_the_files("geometry")
    saved = weights("geometry")
    table = torch.nn.functional.normalize(saved["denoiser.geometry.embeddings"]).numpy()
    data = set_up(Parsed(["validate", "--ckpt_path", "geometry"]))
    data.data.attach(data.model.codec, data.model.context_length, 0)
    answers = data.data.val_documents()
    used = table[answers.token_ids[answers.supervised]]
    variances = np.linalg.svd(np.cov(used.T), compute_uv=False)
    assert list(last_values("geometry", "geometry/variance_share/").values()) == pytest.approx(
        variances / variances.sum(), rel=1e-4, abs=1e-6
    )
    gamma = last_values("geometry", "noise_schedule/gamma/")
    assert [gamma["t=0.0"], gamma["t=1.0"]] == pytest.approx(saved["denoiser.geometry.schedule.endpoints"].tolist())
    assert _read_tensor_tsv_file("geometry/tensorboard/projector/tensors.tsv") == pytest.approx(table, abs=1e-5)


def test_acceptance_by_draft_position_is_that_of_test(lab):
    run(command("dlite", "drafts", ("DraftPositions", {}), flags="--data.val prompts.jsonl"))
    run("test --ckpt_path drafts --output drafts.json")
    found = figures_in("drafts.json")
    expected = {f"accepted/position={i}": found[f"drafter/accepted_at_{i}"] for i in range(1, 8)}
    assert last_values("drafts", "draft_position/") == pytest.approx({**expected, "tau": found["drafter/tau"]})


@pytest.mark.parametrize("attention", [CleanPrefix(), Bidirectional(canvas=8)], ids=["blocks", "canvas"])
def test_the_losses_by_position_add_up_to_the_bound(attention):
    model = tiny(BlockDLM, block_size=4, attention=attention)
    batch = whole_batch(documents(chat(random_tokens(5), random_tokens(6))))
    with torch.no_grad():
        totals, counts = zip(*model.losses_by_position(batch).values(), strict=True)
        assert sum(totals) == pytest.approx(float(model.measures(batch)["bound"][0]))
    # Blocks are counted from the document's start, and a canvas from the answer's.
    assert counts == ((1, 2, 2, 1) if attention == CleanPrefix() else (2, 2, 1, 1))


def test_one_token_a_step_takes_the_steps_from_one_to_the_block_size():
    class FromTheRight(FixedCountSampler):
        def accept(self, confidence):
            confidence += (confidence >= 0) * torch.arange(4)
            return super().accept(confidence)

    loop = tiny(BlockDLM, block_size=4).loop(FromTheRight(tokens_per_step=1, max_new_tokens=10), batch_size=1)
    Session(loop).generate(random_tokens(6))
    assert loop.stepper.steps_by_position() == {0: (8, 2), 1: (6, 2), 2: (4, 2), 3: (2, 2)}


def test_problems_keep_their_patterns_and_plain_text_is_not_graded(lab):
    model = lit_dlm.load("runs/lab-ar")

    def load(**sources):
        data, problems = DataModule(**sources), Problems(2, batch_size=2)
        data.attach(model.codec, model.context_length, 0)
        problems.load(model, data)
        return problems

    rows = [{"question": "Ann has 1 pens .", "answer": "never", "answer_pattern": "(?s).*"}]
    assert load(val=write_rows(Path("patterns.jsonl"), rows)).answer(model, {}).figures["accuracy"] == 1
    assert [question.reference[:4] for question in load(train="train.jsonl").questions] == ["####"] * 2
    assert not load(val=write_rows(Path("plain.jsonl"), [{"text": "Ann has 1 pens , buys 2 ."}])).are_graded


def test_problems_from_the_hub_need_no_network_once_their_tokens_are_cached(lab, monkeypatch):
    model, problems = lit_dlm.load("runs/lab-ar"), Problems(1, batch_size=1)
    rows = Dataset.from_list([{"question": "Ann has 1 pens .", "answer": "#### 1"}]).to_iterable_dataset()
    online, offline = (DataModule(val="hub:me/set:val") for _ in range(2))
    for data in (online, offline):
        data.attach(model.codec, model.context_length, 0)
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: rows)
    online.val_documents()
    monkeypatch.setattr("datasets.load_dataset", None)
    problems.load(model, offline)
    assert [question.reference for question in problems.questions] == ["#### 1"]


def test_the_projectors_labels_stay_text(tmp_path):
    texts = ["7", "", "a\tb\nc\r", "<img src=x>", "\x1b\u2028", "<|end|>"]
    write_projector(tmp_path, torch.eye(6), texts, step=1)
    table = (tmp_path / "projector" / "metadata.tsv").read_text()
    assert [json.loads(line.split("\t")[0]) for line in table.splitlines()[1:]] == texts
    assert "<img" not in table


@pytest.mark.slow
def test_two_ranks_log_what_one_does(lab):
    fsdp = "--config trainer/fsdp"
    window = ("KVWindowAblation", {"schedule": {0: 0, 1: 4, 2: 0}, "decode": [0, 4]})
    geometry = [("EmbeddingGeometry", {}), ("NoiseSchedule", {}), ("WeightDrift", {})]
    cases = {
        "dlm": ([*OF_BLOCKS, ("BlockSizeAblation", {"schedule": {0: 2, 1: 4}})], "", fsdp),
        "sigma": (geometry, "", fsdp),
        "dlite": ([window, ("DraftPositions", {})], "--model.recipe SingleStage", "--trainer.strategy ddp"),
    }
    commands = {}
    for method, (callbacks, flags, strategy) in cases.items():
        run(command(method, f"{method}-one", *callbacks, flags=flags))
        name = f"{method}-two"
        commands[name] = [command(method, name, *callbacks, flags=f"{flags} --trainer.devices 2 {strategy}")]
    for name, reports in job(lab, commands).items():
        assert [report["status"] for report in reports] == [0, 0], reports
        ours, expected = (last_values(folder, "") for folder in (name, f"{name.partition('-')[0]}-one"))
        tags = [tag for tag in expected if "=" in tag]
        assert {tag: ours[tag] for tag in tags} == pytest.approx({tag: expected[tag] for tag in tags}, rel=0.01)


def test_validation_problems_are_read_with_the_runs_fields_and_encoding(lab):
    Path("own.csv").write_text("Aufgabe,Lösung\nAnn has 2 pens,#### 2\nAnn has 3 pens,#### 3\n", encoding="cp1252")
    reading = "--data.encoding cp1252 --data.fields '{prompt: Aufgabe, answer: Lösung}'"
    run(command("dlm", "own", OF_BLOCKS[0], flags=f"--data.train own.csv --data.val own.csv {reading}"))
    assert last_values("own", "frontier/accuracy/").keys() == {"threshold=0", "threshold=1"}
