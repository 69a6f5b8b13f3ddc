"""A field that changes what a row means is read, or the row is refused."""

import pytest

from lit_dlm.errors import UserError
from tests.data.chat.templates import PLAIN, assistant, learnt, make_codec, user

CODEC = make_codec(PLAIN)
PAIR = {"prompt": "q", "completion": "a"}


def exchange(prompt, answer):
    return f"<turn>user\n{prompt}<end>\n<turn>assistant\n«{answer}<end>»"


@pytest.fixture
def read(attached, write):
    return lambda *rows, **settings: learnt(attached(codec=CODEC, val=write(rows), **settings))


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": "0"}, {"loss": False}, {"train": False}, {"masked": True}])
def test_a_marked_turn_is_context_and_not_learnt(read, mark):
    [text] = read({"messages": [user("a"), assistant("bad", **mark), user("b"), assistant("good", weight=1)]})
    assert text == "<turn>user\na<end>\n<turn>assistant\nbad<end>\n" + exchange("b", "good")


@pytest.mark.parametrize("mark", [{"label": False}, {"Label": "FALSE"}, {"kto_tag": 0}, {"weight": 0}])
def test_a_row_that_is_marked_as_bad_is_left_out_and_counted(read, mark, caplog):
    assert read(PAIR | {"label": True}, {"prompt": "q", "completion": "bad"} | mark) == [exchange("q", "a")]
    assert "1 row(s) left out for a `label` that is false" in caplog.text


def test_a_bad_answer_is_no_reference(attached, write):
    rows = [PAIR | {"label": False}, {"messages": [user("q"), assistant("a", weight=0)]}, PAIR]
    assert [one.reference for one in attached(codec=CODEC, test=write(rows)).prompts("test")] == [None, None, "a"]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "q", "choices": ["x", "y"], "answer": 1},
        {"question": "q", "choices": ["x", "y"], "answer": "y"},
        {"question": "q", "options": {"A": "x", "B": "y"}, "answer": "B"},
        {"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
        {"question": "q", "A": "x", "B": "y", "answer": "B"},
        {"query": "q", "choices": '["x", "y"]', "gold": "1"},
    ],
)
def test_choices_are_part_of_the_question(read, row):
    assert read(row) == [exchange("q\nA. x\nB. y\nAnswer with the letter only.", "B")]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "q", "context": "c", "response": "a", "category": "qa"}, "q\n\nc"),
        ({"instruction": "q", "context": "", "response": "a"}, "q"),
        ({"question": "q", "passage": "c", "answer": "a"}, "q\n\nc"),
        ({"prompt": "c, so q", "context": "c", "answer": "a"}, "c, so q"),
    ],
)
def test_a_context_reaches_the_model_once(read, row, prompt):
    assert read(row) == [exchange(prompt, "a")]


def test_a_system_field_opens_the_chat(read):
    assert read(PAIR | {"system": "s"}) == ["<turn>system\ns<end>\n" + exchange("q", "a")]


@pytest.mark.parametrize(
    ("field", "value"), [("label", 0), ("weight", 0.5), ("images", ["a.png"]), ("documents", [{"text": "d"}])]
)
def test_a_field_that_cannot_be_honoured_is_refused_until_it_is_passed_over(read, field, value):
    with pytest.raises(UserError, match=f"`{field}`.*--data.fields"):
        read(PAIR | {field: value})
    assert read(PAIR | {field: value}, fields={field: ""}) == [exchange("q", "a")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [user("q"), assistant("a", weight=0.5)]}, "only 0 and 1"),
        ({"messages": [user("q"), assistant("a", mask=True)]}, "opposite things"),
        ({"messages": [user("q"), assistant("a", weight=1, loss=False)]}, "disagree"),
        ({"question": "q", "choices": ["1", "2"], "answer": "1"}, "both one choice's text and another's index"),
        ({"question": "q", "choices": ["x", "y"], "answer": 2}, "from 0 to 1"),
    ],
)
def test_an_ambiguous_mark_is_refused(read, row, cause):
    with pytest.raises(UserError, match=cause):
        read(row)
