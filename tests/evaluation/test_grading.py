from concurrent.futures import ThreadPoolExecutor

import pytest

from lit_dlm.evaluation.grading import is_correct


@pytest.mark.parametrize(
    ("text", "reference", "right"),
    [
        ("7 + 5 = 12 #### 12", "so 12\n#### 12", True),
        ("it is 12 #### 13", "#### 12", False),
        ("#### 12\nQuestion: 5 more? #### 17", "#### 12", True),
        ("She pays $1,200.00.", "#### 1200", True),
        ("from 3-12", "12", True),
        ("#### -12", "#### 12", False),
        ("#### 120", "#### 12", False),
        ("#### .5", "#### 5", False),
        ("#### 3/4", "#### 3", False),
        ("#### 3/4", "#### 0.75", True),
        ("#### −5", "#### -5", True),
        ("12 ####", "#### 12", False),
        (" New  York\n", "New York", True),
        ("York", "New York", False),
        ("190 - 10 = $180.00\n\nSo he makes $180 if he sells 20 candles.", "20", False),
        ("190 - 10 = $180.00\n\nSo he makes $180 if he sells 20 candles.", "180", True),
        ("2 + 3 = 5\nHe has 5 pens. With one more, he has 6.", "6", True),
        ("a ####", "a #### ", True),
        ("#### Step 1\nAdd them.\n#### Step 2\nThe total is 18.", "#### 18", True),
        ("#### Step 1\nAdd them.\nThe total is 18.", "#### 1", False),
        ("#### 1. Add them\nThe total is 18.", "#### 18", True),
        (r"So \boxed{7{,}250} in 3 years.", "#### 7250", True),
        (r"\boxed{7{,}250}", "#### 250", False),
        ("The answer is 18, after 3 days.", "18", True),
        ("She has **18** eggs after 3 days.", "18", True),
        ("<think>It is 17.</think>18", "18", True),
        ("<think>It is 18", "18", False),
        ("It is 17</think>It is 18", "17", False),
    ],
)
def test_grading(text, reference, right):
    assert is_correct(text, reference) == right


COLOURS = ["red", "dark red", "a blue sky", "green"]


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("B", "B"),
        ("b", "B"),
        ("B.", "B"),
        ("(B)", "B"),
        ("**B**", "B"),
        ("B. dark red", "B"),
        ("B) dark red\n\nThat is because A is too light.", "B"),
        ("<think>A? No.</think>\nB", "B"),
        ("The correct answer is B.", "B"),
        ("A is too light.\nAnswer: B", "B"),
        (r"\boxed{\text{B}}", "B"),
        ("A.", "A"),
        ("A leaf is green.", "D"),
        ("It is dark red.", "B"),
        ("I think so.", None),
        ("B or C", None),
        ("A. red\nB. dark red\nC. a blue sky", None),
        ("It is green, or a blue sky.", None),
        ("<think>B", None),
        ("", None),
    ],
)
def test_a_choice_is_read_as_chat_models_write_it(text, letter):
    assert [one for one in "ABCD" if is_correct(text, one, COLOURS)] == ([letter] if letter else [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "reference", "right"),
    [
        (r"\boxed{\frac{1}{2}}", "0.5", True),
        (r"\boxed{0.5}", r"So it is $\boxed{\dfrac12}$.", True),
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}", True),
        (r"\boxed{\sqrt{6}}", r"2\sqrt{2}", False),
        (r"The answer is $1 + x^2$.", "x^2+1", True),
        (r"\boxed{(1, 2)}", r"\boxed{(2, 1)}", False),
        (r"\boxed{18 \text{ eggs}}", "#### 18", True),
    ],
)
def test_formulas_are_compared_by_their_value(text, reference, right):
    assert is_correct(text, reference) == right


ODD = ["9" * 100_000, "#### " + "9" * 5000, "#### 1/0", r"\boxed{" * 20_000, "$" * 50_000, "**a" * 50_000, "\0\ud83d"]
ODD += [
    "answer: " * 20_000,
    "#### a" * 20_000,
    "(" * 50_000,
    " " * 100_000 + "x",
    "1," * 50_000,
    "#### ٣",
    r"\(" * 9000,
]
ODD += [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{\frac{1}{0}}", r"\boxed{99999999!}", r"\boxed{" + "(" * 900 + "}"]


@pytest.mark.slow
@pytest.mark.parametrize("text", ODD, ids=lambda text: ascii(text[:12]))
@pytest.mark.parametrize("reference", ["#### 18", "B", r"\frac{x}{2}", "New York"])
def test_an_odd_answer_is_wrong_and_no_error_on_any_thread(text, reference):
    assert not is_correct(text, reference, COLOURS)
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(is_correct, text, reference, COLOURS).result()
