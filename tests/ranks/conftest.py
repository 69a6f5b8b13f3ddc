import contextlib

import pytest

from tests.cli.lab import METHODS, build_lab
from tests.cli.shell import run


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The working folder of a module's tests, with a finished run of each method."""
    folder = build_lab(tmp_path_factory.mktemp("lab"))
    with contextlib.chdir(folder):
        for method in METHODS:
            run(f"fit --config lab/{method}.yaml")
        yield folder
