import pytest

from tests.cli.lab import build_lab


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return build_lab(tmp_path)
