"""A program that was written against a release keeps working. The snapshots were made from the releases' code."""

import hashlib
import json
from pathlib import Path

import pytest

from tests.methods.dlite.drafters import greedy
from tests.released import surface
from tests.released.two_ahead import TwoAhead
from tests.tiny import chat, documents, random_tokens, stock, tiny, whole_batch

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "cd8b6fa.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(old, new):
    """Whether a call or a subclass that suits `old` may fail, or mean something else, under `new`."""
    if old is None or new is None:
        return old is not None
    if all(isinstance(item, str) for item in old + new):
        return not set(new) <= set(old)  # a class, with a new abstract method
    positions = [[name for name, kind, *_ in parameters if kind in POSITIONAL] for parameters in (old, new)]
    was, now = ({name: (kind, default) for name, kind, *default in parameters} for parameters in (old, new))
    return (
        positions[0] != positions[1][: len(positions[0])]
        or any(name not in now or (default and default != now[name][1]) for name, (_, default) in was.items())
        or any(not (name in was or default or kind.startswith("VAR")) for name, (kind, default) in now.items())
    )


A, B = ["a", "POSITIONAL_OR_KEYWORD"], ["b", "POSITIONAL_OR_KEYWORD", "1"]


@pytest.mark.parametrize(
    ("new", "is_a_break"),
    [
        ([A, B, ["c", "KEYWORD_ONLY", "0"]], False),
        ([[*A, "0"], B], False),
        ([A], True),
        ([B, A], True),
        ([A, [*B[:2], "2"]], True),
        ([A, ["b", "KEYWORD_ONLY", "1"]], True),
        ([A, B, ["c", "KEYWORD_ONLY"]], True),
        (None, True),
    ],
)
def test_a_signature_may_only_grow(new, is_a_break):
    assert breaks([A, B], new) == is_a_break


def test_every_released_name_takes_the_calls_that_it_took():
    now = surface.names()
    assert [name for name, old in RELEASED["names"].items() if name not in now or breaks(old, now[name])] == []


def test_every_released_flag_and_config_key_is_still_taken():
    now = surface.flags()
    gone = {command: set(flags) - set(now.get(command, ())) for command, flags in RELEASED["flags"].items()}
    assert gone == {command: set() for command in gone}


def test_the_released_example_is_unchanged():
    assert hashlib.sha256((HERE / "two_ahead.py").read_bytes()).hexdigest().startswith("e3befbb00a000802")


def test_the_released_example_trains_scores_and_decodes_the_greedy_tokens():
    model, prompts = tiny(TwoAhead), [random_tokens(length) for length in (1, 9, 70, 130)]
    model(whole_batch(documents(chat(random_tokens(4), random_tokens(9)))))["loss"].backward()
    assert model.head.weight.grad.any()
    plain = stock(model)
    expected = [greedy(plain, prompt, 70) for prompt in prompts]
    assert [result.token_ids for result in model.generate(prompts, max_new_tokens=70, batch_size=3)] == expected
    session = model.session(max_new_tokens=70)
    session.generate(prompts[2])
    again = session.generate(prompts[2])
    assert (again.token_ids, again.stats.reused_tokens) == (expected[2], 69)
    assert model.score([prompts[1]], [expected[1][:1]]) < 0
