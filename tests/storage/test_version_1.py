"""What format version 1 stored still loads, and gives what it gave then. fixtures/v1/make.py made the files."""

import json
import re
import shutil
from pathlib import Path

import pytest

import lit_dlm
from tests.cli.shell import curve, run
from tests.storage.recording import answers, scores

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "copy")


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_a_stored_model_gives_its_recorded_output_from_any_working_directory(copy, tmp_path, monkeypatch, name):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    model, expected = lit_dlm.load(copy / name, device="cpu"), EXPECTED["models"][name]
    assert type(model).__name__ == expected["method"]
    assert answers(model) == expected["answers"]
    assert scores(model) == pytest.approx(expected["scores"], rel=1e-3, abs=1e-4)


def test_the_stored_checkpoint_resumes_to_the_recorded_model(copy, monkeypatch):
    monkeypatch.chdir(copy)  # the run names its data and starting weights from there
    expected = EXPECTED["resumed"]
    run(f"fit --ckpt_path run --trainer.max_steps {expected['steps']} --trainer.log_every_n_steps 1")
    assert list(curve("run", "train/loss")) == [4, 5, 6]
    assert scores(lit_dlm.load("run", device="cpu")) == pytest.approx(expected["scores"], rel=1e-3, abs=1e-4)


def test_the_fixtures_name_no_absolute_path():
    files = [file for file in FIXTURES.rglob("*") if file.is_file() and file.suffix not in (".py", ".pyc")]
    assert FIXTURES / "run/checkpoints/last.ckpt" in files
    absolute = re.compile(rb"(?<![\w./])/[a-z]{3,}/[\w.-]{3,}")
    assert {str(file): found for file in files if (found := absolute.findall(file.read_bytes()))} == {}
