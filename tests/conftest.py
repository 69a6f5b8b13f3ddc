import logging

import pytest
import torch
from tensorboard.summary.writer import event_file_writer


def pytest_addoption(parser):
    parser.addoption("--gpu-check", action="store_true", help="Run the GPU's tests even if there is none.")


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    """A fixture of a wider scope is made before `isolated`, and its weights would depend on the order of the tests."""
    if fixturedef.scope != "function":
        torch.manual_seed(0)


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """No test sees the user's token cache, or a seed or log handler that another test left behind."""
    monkeypatch.setenv("LIT_DLM_CACHE", str(tmp_path_factory.getbasetemp() / "tokens"))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    torch.manual_seed(0)
    yield
    logging.getLogger("lit_dlm").handlers = []


# TensorBoard orders event files by name, which ends in this counter. Within one second, 10 would come before 9.
event_file_writer._global_uid._value = 10**6
