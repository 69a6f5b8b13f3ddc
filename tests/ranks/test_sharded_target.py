"""A drafter whose target is divided among the ranks takes the steps of one process."""

import contextlib
import json
from pathlib import Path

import pytest
import torch

from lit_dlm import Autoregressive
from lit_dlm.storage.checkpoints import open_checkpoint
from tests.cli.lab import build_lab
from tests.cli.shell import curve, weights
from tests.methods.dlite.targets import save_target
from tests.ranks.test_same_experiment import FSDP, assert_same, fit
from tests.ranks.worker import execute, job
from tests.tiny import tiny

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sharded_target")]

SHARDED = f"{FSDP} --model.shard_target true --model.feature_cache_gb 1"
# With one example, rank 0 has none, and finds its stand-in in its cache. With five, the ranks need 1 and 2 passes.
CASES = {"qwen3": 1, "qwen3_5": 5}


def command(target, way, flags="", *probes):
    name, entry = fit("dlite", CASES[target], f"{target}-{way}", f"--model.target {target} {flags}")
    return name, [*entry, "short_passes 30", *probes]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    with contextlib.chdir(folder := build_lab(tmp_path_factory.mktemp("lab"))):
        tiny(Autoregressive, config={"num_hidden_layers": 4}).save("qwen3")
        save_target("qwen3_5", "qwen3_5", torch.bfloat16)
        commands = dict(command(case, "sharded", SHARDED, "held") for case in CASES)
        commands |= dict(
            [command("qwen3_5", "bf16", f"{SHARDED} --trainer.precision bf16-mixed --trainer.max_steps 3")]
        )
        _, resumed = command("qwen3_5", "resumed", SHARDED)
        commands |= {"stopped": [*resumed, "signalled 15 5"], "resumed": resumed}
        commands["validated"] = [f"validate --ckpt_path {command('qwen3_5', 'sharded')[0]} {FSDP}", "held"]
        commands["decoding"] = command("qwen3", "decoding", f"{SHARDED} --trainer.callbacks+=DraftPositions")[1]
        on_one = dict(command(case, "one") for case in CASES)
        yield job(folder, commands) | {name: [execute(name, *entry)] for name, entry in on_one.items()}


@pytest.mark.parametrize("case", CASES)
def test_losses_gradients_and_weights_are_those_of_one_process(reports, case):
    (name, _), (reference, _) = command(case, "sharded"), command(case, "one")
    assert [rank["status"] for rank in reports[name]] == [0, 0], reports[name]
    assert_same(name, reference, tolerance=1e-4)
    experiments = [json.loads(Path(run, "run.json").read_text())["experiment"] for run in (name, reference)]
    assert experiments[0] == experiments[1]


@pytest.mark.parametrize("case", CASES)
def test_no_rank_holds_or_stores_the_whole_target(reports, case):
    name, _ = command(case, "sharded")
    shares = [share for key, (_, share) in json.loads(Path(f"{name}.json").read_text()).items() if "backbone" in key]
    assert max(shares) < 0.51
    first, second = (json.loads(Path(f"{name}-{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert first["layers"] == (2 if case == "qwen3" else 1)  # a tested family's last layer goes with its head
    stored = open_checkpoint(Path(name, "checkpoints/last.ckpt"))["state_dict"]
    assert not any(key.startswith("backbone") for key in stored)
    assert first["saved"] == sum(value.shape.numel() for value in stored.values())


def test_it_resumes_validates_and_trains_in_bf16(reports):
    name, _ = command("qwen3_5", "sharded")
    assert [reports[run][0]["status"] for run in ("stopped", "resumed", "validated")] == [143, 0, 0]
    assert "from step 5" in reports["resumed"][0]["output"]
    # The cache is lost, and a document that is read again beside others is rounded differently.
    torch.testing.assert_close(weights(command("qwen3_5", "resumed")[0]), weights(name), atol=1e-7, rtol=0)
    assert curve(command("qwen3_5", "bf16")[0], "train/loss")[1] == pytest.approx(curve(name, "train/loss")[1], 0.05)
    assert json.loads(Path("validated-0.json").read_text())["layers"] == 1
    [line] = [line for line in reports["validated"][0]["output"].splitlines() if "val/l1" in line]
    assert float(line.split()[-1]) == pytest.approx(curve(command("qwen3_5", "one")[0], "val/l1")[8], rel=1e-3)


def test_a_study_that_decodes_is_refused_before_the_first_step(reports):
    assert reports["decoding"][0]["status"] == 2
    assert "DraftPositions: With shard_target no rank holds the whole target" in reports["decoding"][0]["output"]
