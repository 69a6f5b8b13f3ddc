import io
import json
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from lit_dlm.cli import COMMANDS
from lit_dlm.methods.block_dlm import ThresholdSampler
from lit_dlm.program import program
from tests.cli.shell import refused, run, suggested
from tests.tiny import ROOT, read_rows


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
    assert command in lines[0].split()
    assert 5 < len(lines) < 130


def test_the_top_level_help_loads_no_library():
    script = "import sys, lit_dlm.cli; lit_dlm.cli.main(['--help']); sys.exit('torch' in sys.modules)"
    assert "generate" in subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)


@pytest.mark.parametrize(
    "start", [["my folder/main.py"], ["-m", "lit_dlm"], [Path(sys.executable).with_name("lit-dlm")]]
)
def test_the_program_names_itself_as_a_shell_finds_it_and_knows_its_version(start):
    Path("my folder").mkdir()
    Path("my folder/main.py").write_text((ROOT / "main.py").read_text())
    usage = subprocess.check_output([sys.executable, *start, "--help"], text=True)
    [line] = re.findall(r".* --version", usage)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert subprocess.check_output(line, shell=True, text=True) == f"lit-dlm {version}\n"


@pytest.mark.parametrize("command", ["", "fit"])
def test_the_commands_that_a_help_shows_run(command, capsys):
    with suppress(SystemExit):
        run(f"{command} --help")
    text = re.sub(r"(?<=\w-)\n", "", capsys.readouterr().out)
    [shown] = re.findall(r"`([^`]* fit --model.help [^`]*)`", " ".join(text.split()))
    with pytest.raises(SystemExit, match="0"):
        run(shown.removeprefix(program()))
    assert "block_size" in capsys.readouterr().out


@dataclass(frozen=True)
class Outsider(ThresholdSampler):
    pass


def test_each_next_command_runs_as_printed_with_awkward_paths_and_a_class_from_outside(trained, capsys, monkeypatch):
    def follow(command):
        """The names of the commands that this one leads to."""
        run(command)
        if not (errors := capsys.readouterr().err).splitlines()[-1].startswith("Next: "):
            return []
        return [suggested(errors).split()[0], *follow(suggested(errors))]

    monkeypatch.setattr(sys, "stdin", io.StringIO())
    model = f"--model.backbone runs/lab-ar --model.sampler {__name__}.Outsider"
    folder = shlex.quote("Ann's run; 1")
    fit = f"--config lab/dlm.yaml {model} --trainer.default_root_dir {folder}"
    assert follow(f"plan {fit}") == ["prepare", "fit", "test"]
    for command in (
        f"fit {fit} --data.test null",
        f"validate --ckpt_path {folder} --trust_classes true",
        f"export {folder} 'an export' --trust_classes true",
    ):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Ann has\n"))
        assert follow(command) == ["generate"]


def test_the_test_after_predict_reads_and_answers_as_predict_did(trained, capsys):
    Path("my prompts.csv").write_text("q,a\ncafé,1\n", encoding="cp1252")
    data = {"predict": "my prompts.csv", "fields": {"prompt": "q", "answer": "a"}, "encoding": "cp1252"}
    Path("own.yaml").write_text(json.dumps({"data": data, "output": "answers.jsonl"}))
    run("predict --ckpt_path runs/lab-ar --config own.yaml --model.sampler.temperature 5")
    run(suggested(capsys.readouterr().err))
    [file] = Path("runs/lab-ar/tests").glob("*/results.json")
    [example] = json.loads(file.read_text())["examples"]
    assert example["answers"][0]["text"] == read_rows("answers.jsonl")[0]["text"]
