"""The engine's main tests, for the ways of decoding that the quick suite has no time for."""

import inspect

import pytest

from tests.engine import test_engine, test_launcher
from tests.methods.every_method import SLOW_DECODERS

TESTS = (
    test_engine.test_mixed_settings_shared_prefixes_aborts_and_a_small_cache_change_no_answer,
    test_engine.test_a_row_that_gives_its_pages_back_goes_on_with_the_same_answer,
    test_launcher.test_a_few_graphs_give_the_answers_of_plain_calls_as_rows_come_and_go,
    test_launcher.test_a_step_waits_for_the_device_once,
)


@pytest.mark.slow
@pytest.mark.parametrize("test", TESTS)
@pytest.mark.parametrize("name", SLOW_DECODERS)
def test_it_passes(name, test, request):
    given = {"name": name, "padded": True}
    test(**{key: given.get(key) or request.getfixturevalue(key) for key in inspect.signature(test).parameters})
