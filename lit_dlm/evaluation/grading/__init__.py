"""Whether an answer is right."""

import re
from collections.abc import Sequence

from lit_dlm.evaluation.grading.choices import chosen_letter
from lit_dlm.evaluation.grading.mathematics import LONGEST_FORMULA, NUMBER, are_equal, is_mathematics, last_boxed

MARKER = "####"
# A Markdown heading starts a line, has a word or a numbered title, and has more text below it.
_HEADING = re.compile(r"^ {0,3}#{4,6}(?=[ \t*]+(?:\d+[.):][ *]+)?[^\W\d][^\n]*\n\s*\S)", re.MULTILINE)
_STATED = re.compile(r"\banswer\W{0,3}(?:is\b|:)[\s:*]*(?=((?:[^\n.]|\.\d){0,200}))", re.IGNORECASE)
_BOLD = re.compile(r"\*\*([^*\n]+)\*\*")
_FORMULA = re.compile(r"\$\$?([^$]+)\$|\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]", re.DOTALL)
_LATEX_COMMA = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d)")


def is_correct(text: str, reference: str, choices: Sequence[str] = ()) -> bool:
    """The reference may be a choice's letter, a number or a formula, perhaps after a worked solution.

    Any other must be equal to the answer, apart from spacing. Reasoning in <think> tags is left out of both.
    """
    text, reference = (_HEADING.sub("", _without_thought(one)) for one in (text, reference))
    if text.split() == reference.split() != []:
        return True
    expected = reference.rpartition(MARKER)[2].strip()
    if re.fullmatch("[A-Z]", expected):
        return chosen_letter(text.rpartition(MARKER)[2], choices) == expected
    if NUMBER.fullmatch(expected):
        return are_equal(expected, _final_number(_LATEX_COMMA.sub(",", text)))
    if expected and text.rpartition(MARKER)[2].split() == expected.split():
        return True
    formula = last_boxed(expected) or (expected if is_mathematics(expected) else "")
    find = _final_number if NUMBER.fullmatch(formula) else _final_formula
    return bool(formula) and are_equal(formula, find(text))


def _without_thought(text: str) -> str:
    """A thought that never ends has given no answer. Some templates open the thought in the prompt."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def _final_number(text: str) -> str:
    """The one after the first marker, in the last box, stated as the answer, in bold at the end, or else the last."""
    _, marker, after = text.partition(MARKER)
    if marker:
        return _first_number(after)
    if boxed := last_boxed(text):
        return boxed
    stated = [said.rpartition("=")[2] for said in _STATED.findall(text)]
    bold = [one for one in _BOLD.findall(text.rstrip().rpartition("\n")[2]) if not one.endswith(":")]
    marked = [*map(_first_number, stated[-1:]), *(_last_number(one) for one in bold[-1:])]
    return next(filter(None, marked), None) or _restated_result(text) or _last_number(text)


def _restated_result(text: str) -> str:
    """That of the last calculation, if a closing sentence repeats it, as in "So it costs $192 for 16 glasses"."""
    worked, _, closing = text.rstrip().rpartition("\n")
    result = "" if "=" in closing or "=" not in worked else _first_number(worked.rpartition("=")[2])
    if not NUMBER.fullmatch(result) or len(closing) > LONGEST_FORMULA:
        return ""
    said = NUMBER.findall(re.split(r"(?<=[.!?]) ", closing)[-1])
    return result if any(are_equal(result, number) for number in said) else ""


def _final_formula(text: str) -> str:
    _, marker, after = text.partition(MARKER)
    if boxed := not marker and last_boxed(text):
        return boxed
    text = after.strip().partition("\n")[0] if marker else next(reversed(_STATED.findall(text)), text)
    return next(("".join(groups) for groups in reversed(_FORMULA.findall(text))), text)


def _first_number(text: str) -> str:
    """A fraction in LaTeX counts as one."""
    found = re.search(rf"-?\\d?frac\{{\d+\}}\{{\d+\}}|{NUMBER.pattern}", text)
    return found[0] if found else ""


def _last_number(text: str) -> str:
    return next(reversed(re.findall(rf"-?\\d?frac\{{\d+\}}\{{\d+\}}|{NUMBER.pattern}", text)), "")
