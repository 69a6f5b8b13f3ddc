from functools import cache

import pytest

from tests.methods.every_method import decoder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return cache(lambda name: decoder(name, tmp_path_factory.mktemp("model")))
