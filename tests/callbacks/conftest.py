import contextlib

import pytest

from tests.cli.lab import build_lab
from tests.cli.shell import run


@pytest.fixture(scope="session")
def built_lab(tmp_path_factory):
    folder = build_lab(tmp_path_factory.mktemp("callbacks"))
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIT_DLM_CACHE", str(tmp_path_factory.getbasetemp() / "tokens"))
        run("fit --config lab/ar.yaml")
    return folder


@pytest.fixture
def lab(built_lab, monkeypatch):
    monkeypatch.chdir(built_lab)
    return built_lab
