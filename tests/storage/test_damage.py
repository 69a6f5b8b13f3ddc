"""A file that is there and broken is an error that names it."""

import shutil
from pathlib import Path

import pytest

import lit_dlm
from tests.methods.every_method import METHODS
from tests.storage.damaging import zero_some

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
SMALL = ["config.json", "generation_config.json", "lit_dlm.json", "tokenizer_config.json", "chat_template.jinja"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "model"
    METHODS["sigma"](None).save(folder)
    return folder


@pytest.fixture
def model(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "model")


@pytest.mark.parametrize("name", ["model.safetensors", "method.safetensors", *SMALL])
def test_a_zeroed_block_in_any_file_of_a_model_is_found(model, name):
    zero_some(model / name)
    with pytest.raises(lit_dlm.UserError, match=f"{name} is damaged"):
        lit_dlm.load(model)


@pytest.mark.parametrize("content", ["", "[]", "[" * 100_000], ids=["empty", "list", "deep"])
@pytest.mark.parametrize("name", SMALL[:-1])
def test_no_default_stands_in_for_a_small_file(model, name, content):
    (model / name).write_text(content)
    with pytest.raises(lit_dlm.UserError, match=f"{name} is damaged"):
        lit_dlm.load(model)


def test_a_zeroed_block_in_a_released_checkpoint_is_found(tmp_path):
    zero_some(file := Path(shutil.copy(FIXTURES / "run/checkpoints/last.ckpt", tmp_path)))
    with pytest.raises(lit_dlm.UserError, match=r"last\.ckpt is not a whole"):
        lit_dlm.load(file)
