import gc
import inspect
import logging

import pytest
import torch
from tensorboard.summary.writer import event_file_writer

from tests.kernels.triton_workers import with_compiler, with_triton  # noqa: F401

# Each takes seconds to import or start, so one worker runs all of its quick tests.
COSTLY_TO_START = {
    "mteb": ("tests/embeddings/",),
    "triton": ("tests/kernels/", "tests/backbone/test_gpu_decoder.py"),
}


def pytest_addoption(parser):
    parser.addoption("--gpu-check", action="store_true", help="Run the GPU's tests even if there is none.")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects, and before the workers' groups are read
def pytest_collection_modifyitems(items):
    for item in items:
        for mark in item.iter_markers("slow_if"):
            [is_slow] = mark.args
            if is_slow(**{name: item.callspec.params[name] for name in inspect.signature(is_slow).parameters}):
                item.add_marker(pytest.mark.slow)
        group = next((name for name, paths in COSTLY_TO_START.items() if item.nodeid.startswith(paths)), None)
        if group and not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    """Spare the garbage collector the millions of objects that torch, transformers and Lightning import."""
    gc.freeze()
    gc.set_threshold(20_000)
    try:
        return (yield)
    finally:
        gc.unfreeze()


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
