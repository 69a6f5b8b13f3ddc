"""What `export` and `fit` do with any method's `as_export`, and the upload, which meets only a mock."""

import logging
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest.mock import create_autospec

import huggingface_hub
import pytest
import torch
from lightning import Trainer
from safetensors.torch import save_file

from lit_dlm import Autoregressive, DataModule, UserError
from tests.cli.exporting.test_adapters import QUIET
from tests.cli.shell import refused, run
from tests.tiny import tiny


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """With the real functions' signatures."""
    for name in ("create_repo", "upload_folder"):
        monkeypatch.setattr(huggingface_hub, name, create_autospec(getattr(huggingface_hub, name)))
    huggingface_hub.create_repo.return_value = huggingface_hub.RepoUrl("https://huggingface.co/ann/model")
    return huggingface_hub


@pytest.fixture
def saved():
    tiny(Autoregressive).save("saved")


def export_with(monkeypatch, **changes):
    own = Autoregressive.as_export
    monkeypatch.setattr(Autoregressive, "as_export", lambda model: replace(own(model), **changes))


def test_the_whole_folder_is_uploaded_in_one_call_to_a_private_repository(saved, hub, capsys):
    seen = []
    hub.upload_folder.side_effect = lambda folder_path, **_: seen.extend(Path(folder_path).iterdir())
    run("export saved out --push_to_hub model")
    hub.create_repo.assert_called_once_with("model", private=True, exist_ok=True)
    hub.upload_folder.assert_called_once_with(repo_id="ann/model", folder_path=Path("out"))
    assert {"README.md", "lit_dlm.json", "model.safetensors"} < {file.name for file in seen}
    assert "uploaded to https://huggingface.co/ann/model" in capsys.readouterr().err


@pytest.mark.parametrize("call", ["create_repo", "upload_folder"])
def test_a_failed_upload_keeps_the_export_and_gives_the_command_that_tries_again(saved, hub, capsys, call):
    getattr(hub, call).side_effect = RuntimeError("connection lost\nand more")
    error = refused("export saved 'my out' --push_to_hub ann/model", capsys)
    assert "(connection lost)" in error
    script, *arguments = shlex.split(error.partition("run only: ")[2])
    assert (Path(script).name, arguments) == (
        "hf",
        ["upload", "ann/model", str(Path("my out").resolve()), ".", "--private"],
    )
    assert Path("my out/model.safetensors").is_file()


@pytest.mark.parametrize(
    ("flags", "cause"), [("--push_to_hub a/b/c", "such as you/model"), ("--target saved", "it has no target")]
)
def test_a_flag_that_cannot_work_is_refused_before_anything_is_written(saved, hub, capsys, flags, cause):
    assert cause in refused(f"export saved out {flags}", capsys)
    assert not Path("out").exists()
    assert not hub.create_repo.called


def test_what_a_method_writes_itself_must_be_finite(saved, hub, capsys, monkeypatch):
    def write(folder, dtype):
        (folder / "part").mkdir()
        save_file({"ids": torch.arange(3), "big": torch.tensor([1e6]).to(dtype)}, folder / "part/own.safetensors")

    export_with(monkeypatch, write=write)
    assert "big is not finite in float16" in refused("export saved out --dtype float16 --push_to_hub a/b", capsys)
    assert not Path("out").exists()
    assert not hub.create_repo.called
    run("export saved out")


def test_the_commands_can_be_pasted_into_a_shell_in_any_folder(saved, capsys, monkeypatch):
    export_with(monkeypatch, commands=lambda folder: f"# Lists it\nls \\\n  {shlex.quote(folder)}")
    run('''export saved "it's $out"''')
    listed = subprocess.run(capsys.readouterr().out, shell=True, cwd="lab", capture_output=True, text=True, check=True)
    assert "model.safetensors" in listed.stdout.split()


@pytest.mark.parametrize(
    ("error", "expected"),
    [(None, []), (UserError("Train without x."), ["Train without x."]), (KeyError("x"), ["KeyError: 'x'"])],
)
def test_a_trainer_says_once_and_before_its_first_step_that_export_will_refuse(monkeypatch, caplog, error, expected):
    steps = []

    def as_export(model):
        steps.append(model.global_step)
        if error:
            raise error

    monkeypatch.setattr(Autoregressive, "as_export", as_export)
    model = tiny(Autoregressive)
    for _ in range(2):
        trainer = Trainer(max_steps=1, accelerator="cpu", limit_val_batches=0, **QUIET)
        trainer.fit(model, DataModule(train="train.jsonl", batch_size=2))
        assert trainer.global_step == 1
    warned = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert [text.partition("refuse the result. ")[2] for text in warned if "`export`" in text] == expected
    assert steps == [0, 0]
