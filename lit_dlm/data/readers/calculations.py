"""A task in real text that a small model can learn: list the calculations of a GSM8K solution.

The prompt is the solution without its `<<48/2=24>>` annotations, and the answer is those, one on each line.
"""

import re
from collections.abc import Iterable

from lit_dlm.data.chat.schemas import named_field
from lit_dlm.data.rows import SourceRow
from lit_dlm.digests import digest
from lit_dlm.errors import require

VERSION = 1  # Raise it with any change to the rows.
GSM8K = "hub:openai/gsm8k:main:train"
SPLITS = ("train", "val", "test")
INSTRUCTION = "List the calculations in this solution.\n\n"
CHARACTERS = 260  # a solution has fewer, without its annotations
COUNTS = range(2, 5)

_ANNOTATION = re.compile(r"<<([^<>]+)>>")


def make(rows: Iterable[SourceRow], split: str) -> list[SourceRow]:
    """A problem's split depends on its calculations alone, so no two splits share an answer, whatever the files."""
    made = []
    for record, where in rows:
        annotated = named_field(record, "answer", optional=True)
        require(isinstance(annotated, str), f"{where}: the calculations task needs GSM8K's solution under `answer`")
        solution, calculations = _ANNOTATION.sub("", annotated), _ANNOTATION.findall(annotated)
        answer = "\n".join(calculation.strip() for calculation in calculations)
        if len(solution) < CHARACTERS and len(calculations) in COUNTS and _split_of(answer) == split:
            row = {"question": INSTRUCTION + solution, "answer": answer, "answer_pattern": re.escape(answer)}
            made.append(SourceRow(row, where))
    return made


def _split_of(answer: str) -> str:
    """A sixteenth is for validation, and an eighth for the test."""
    return {"0": "val", "1": "test", "2": "test"}.get(digest(answer, 1), "train")
