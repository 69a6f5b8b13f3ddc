"""A checkpoint that is written in the background."""

import threading

import pytest
import torch

from lit_dlm import UserError
from lit_dlm.storage import saving


def test_it_holds_the_step_at_which_it_began_and_the_old_one_stays_until_then(tmp_path, monkeypatch):
    path, may_write, write = tmp_path / "last.ckpt", threading.Event(), saving.write_checkpoint
    torch.save({"step": 0}, path)
    monkeypatch.setattr(saving, "write_checkpoint", lambda *args: may_write.wait() and write(*args))
    weight, counts = torch.ones(3), {"step": 1}
    save = saving.Save({"state_dict": {"a": weight.detach(), "tied": weight.detach()}, "loop": counts}, path)
    weight += 1
    counts["step"] = 2
    assert not save.is_written
    assert torch.load(path) == {"step": 0}
    may_write.set()
    save.finish()
    stored = torch.load(path)
    assert (stored["state_dict"]["a"].tolist(), stored["loop"]) == ([1, 1, 1], {"step": 1})
    assert stored["state_dict"]["a"].data_ptr() == stored["state_dict"]["tied"].data_ptr()


def test_an_error_of_the_thread_is_raised_by_finish(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot write .*last\.ckpt"):
        saving.Save({}, tmp_path / "file" / "last.ckpt").finish()
