import fcntl

import pytest

from lit_dlm.errors import UserError
from lit_dlm.evaluation.code_runner import CodeRunner


@pytest.mark.parametrize(
    ("program", "outcome"),
    [
        ("print('é' * 10**6)\nassert 1 + 1 == 2", "passed"),
        ("import numpy\nassert numpy.ones(3).sum() == 3", "passed"),
        ("if __name__ == '__main__':\n    raise ValueError", "passed"),
        ("assert 1 + 1 == 3", "failed"),
        ("def broken(:", "failed"),
        ("text = '\ud83d'", "failed"),
        ("input()", "failed"),
        ("import sys\nsys.exit(0)\nassert True", "failed"),
        ("import os\nos._exit(0)\nassert True", "failed"),
        ("open('big', 'wb').write(bytes(2**27))", "failed"),
        ("hog = bytearray(2**31)", "out_of_memory"),
    ],
)
def test_a_program_passes_only_by_reaching_its_end(program, outcome):
    assert CodeRunner(seconds=60, memory_gb=1).run(program) == outcome


def test_a_program_that_outlasts_the_limit_is_ended_with_its_children(tmp_path):
    lock = tmp_path / "lock"
    program = f"import fcntl, os, signal\nheld = open({str(lock)!r}, 'w')\nfcntl.flock(held, fcntl.LOCK_EX)\n"
    assert CodeRunner(seconds=2).run(program + "os.fork()\nsignal.pause()") == "timed_out"
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # free only once both are gone


def test_a_program_sees_neither_our_environment_nor_our_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OUR_SETTING", "1")
    assert CodeRunner().run("import os\nassert 'OUR_SETTING' not in os.environ\nopen('litter', 'w')") == "passed"
    assert list(tmp_path.iterdir()) == []


def test_limits_that_no_program_could_meet_are_refused():
    with pytest.raises(UserError, match="Python cannot start"):
        CodeRunner(memory_gb=0.001).run("pass")
    with pytest.raises(UserError, match="time limit"):
        CodeRunner(seconds=0)
