import logging
import shutil

import pytest

from lit_dlm.runs.processes import fork_server
from tests.cli.lab import METHODS, build_lab
from tests.cli.shell import run


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return build_lab(tmp_path)


@pytest.fixture(autouse=True)
def no_fork_server_unless_slow(request, monkeypatch):
    """`sweep` starts it before it reads a flag, and its imports cost more than all of its refusals together."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(fork_server, "started", lambda: None)


@pytest.fixture(scope="session")
def trained_lab(tmp_path_factory):
    folder = build_lab(tmp_path_factory.mktemp("lab"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("LIT_DLM_CACHE", str(tmp_path_factory.getbasetemp() / "tokens"))
        patch.setattr(logging.getLogger("lit_dlm"), "handlers", [])
        for method in METHODS:
            run(f"fit --config lab/{method}.yaml")
    return folder


@pytest.fixture
def trained(trained_lab, workspace):
    """The finished run of each of the lab's configs, as `runs/lab-ar` and so on."""
    shutil.copytree(trained_lab / "runs", workspace / "runs")
