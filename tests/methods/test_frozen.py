"""A drafter in a layout of another program, which has no tokenizer, no fingerprint and no name of its target."""

import json

import pytest
import torch
from safetensors.torch import load_file

import lit_dlm
from lit_dlm.storage import foreign
from lit_dlm.storage.foreign.base import ANY_BACKBONE, ForeignModel
from tests.cli.shell import refused, run
from tests.methods.dlite.drafters import drafter_for
from tests.tiny import write_rows


@pytest.fixture
def unnamed(tmp_path, monkeypatch):
    drafter, _ = drafter_for(tmp_path)
    drafter.save(tmp_path / "ours")
    method = drafter.settings()
    method["init_args"]["target"] = ""

    class Bare(ForeignModel):
        refers_to, config, transformer = ANY_BACKBONE, None, None
        matches = classmethod(lambda _, stated: "bare" in stated)

        def method(self):
            return method

        def method_weights(self):
            return load_file(tmp_path / "ours" / "method.safetensors")

    monkeypatch.setattr(foreign, "KINDS", (Bare,))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "config.json").write_text(json.dumps({"bare": True}))
    write_rows(tmp_path / "rows.jsonl", [{"question": "Ann has 2 pens .", "answer": "#### 2"}] * 30)
    return drafter


def test_it_loads_once_it_is_given_a_target(unnamed):
    with pytest.raises(lit_dlm.UserError, match=r"bare does not name its target: .* target="):
        lit_dlm.load("bare")
    torch.testing.assert_close(lit_dlm.load("bare", target="target").drafter.state_dict(), unnamed.drafter.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "validate", "prepare --workers 1", "plan"])
def test_a_command_asks_for_its_target(unnamed, command, capsys):
    command += " --ckpt_path bare --data.train rows.jsonl --data.val rows.jsonl --trainer.max_steps 1"
    assert "bare does not name its target: give it with --model.target" in refused(command, capsys)
    run(f"{command} --model.target target")
