"""Triton chooses between compiling and interpreting when it is imported, so each mode gets a process."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.kernels.harness import call_here, set_environment


def _worker(environment):
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed.")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, set_environment, (environment,)) as process:
        yield lambda function, *args, **kwargs: process.submit(function, *args, **kwargs).result()


@pytest.fixture(scope="session")
def with_triton():
    """Calls a function where the kernels can run: here if there is a GPU, else in the interpreter."""
    if torch.cuda.is_available():
        pytest.importorskip("triton")
        yield call_here
    else:
        yield from _worker({"TRITON_INTERPRET": "1"})


@pytest.fixture(scope="session")
def with_compiler(tmp_path_factory):
    """Calls a function where the kernels are compiled, from an empty cache."""
    yield from _worker({"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))})
