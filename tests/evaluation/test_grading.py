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
    ],
)
def test_grading(text, reference, right):
    assert is_correct(text, reference) == right
