import subprocess
import sys
from pathlib import Path

import pytest

from lit_dlm.cli import COMMANDS
from tests.cli.shell import refused, run
from tests.tiny import ROOT


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("--model.blok_size 3", "There is no setting model.blok_size. Did you mean model.block_size?"),
        ("--model.sampler.treshold 1", "Did you mean model.sampler.threshold?"),
        ("--model.threshold 1", "Did you mean model.sampler.threshold?"),
        ("--model.optimizer.learningrate 1", "Did you mean model.optimizer.learning_rate?"),
        ("--trainer.max_step 3", "Did you mean trainer.max_steps?"),
        ("--max_steps 3", "Did you mean trainer.max_steps?"),
        ("--data.trian x", "Did you mean data.train?"),
        ("--ckpt runs/x", "Did you mean ckpt_path?"),
        ("--model.sampler TresholdSampler", "Did you mean ThresholdSampler?"),
        ("--model BlockDML", "Did you mean BlockDLM?"),
        ("--model.sampler.tokens_per_step 2", "is a setting of FixedCountSampler"),
    ],
)
def test_a_misspelt_flag_suggests_the_right_one(arguments, advice, capsys):
    assert advice in refused(f"fit --config lab/dlm.yaml {arguments}", capsys)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("model: {init_args: {blok_size: 3}}", "model.block_size"),
        ("trainr: {max_steps: 3}", "trainer.max_steps"),
        ("data: {batchsize: 3}", "data.batch_size"),
    ],
)
def test_a_misspelt_key_in_a_config_suggests_the_right_one(text, meant, capsys):
    Path("more.yaml").write_text(text)
    assert f"Did you mean {meant}?" in refused("fit --config lab/dlm.yaml --config more.yaml", capsys)


@pytest.mark.parametrize(
    ("command", "meant"),
    [
        ("genrate", "generate"),
        ("sweep --config sweeps/masking --job 2", "--jobs"),
        ("harness --task piqa", "--tasks"),
        ("mteb --task STS12", "tasks"),
        ("fit --config tiny/blok_dlm", "tiny/block_dlm"),
    ],
)
def test_other_misspelt_names_do_too(command, meant, capsys):
    assert f"Did you mean {meant}?" in refused(command, capsys)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_a_help_of_a_few_screens(command, capsys):
    with pytest.raises(SystemExit) as stop:
        run(f"{command} --help")
    assert stop.value.code == 0
    lines = capsys.readouterr().out.splitlines()
    assert f" {command} " in lines[0]
    assert 5 < len(lines) < 130


def test_the_top_level_help_loads_no_library():
    script = "import sys, lit_dlm.cli; lit_dlm.cli.main(['--help']); sys.exit('torch' in sys.modules)"
    assert "generate" in subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
