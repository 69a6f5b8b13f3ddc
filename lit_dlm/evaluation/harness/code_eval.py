"""Our code runner in the place of the Hub's `code_eval`, which the harness's HumanEval and MBPP load at import."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from lit_dlm.errors import require
from lit_dlm.evaluation.code_runner import CodeRunner
from lit_dlm.evaluation.statistics import pass_at

WORKERS = 4  # each may take the whole limit on memory


class _CodeEval:
    """A task's module keeps this for good, so the limits are looked up at each use."""

    def __init__(self) -> None:
        self.active: list[tuple[CodeRunner, Counter[str]]] = []

    def compute(
        self, *, references: Sequence[str], predictions: Sequence[Sequence[str]], k: Sequence[int]
    ) -> tuple[dict[str, float], list[list[str]]]:
        """Unbiased pass@k, and each candidate's outcome. As in `code_eval`, a k above their number is left out."""
        require(self.active, "Generated code runs only inside `with running_code():`.")
        runner, counts = self.active[-1]
        with ThreadPoolExecutor(min(WORKERS, os.cpu_count() or 1)) as pool:
            outcomes: list[list[str]] = [
                list(pool.map(runner.run, [f"{candidate}\n{tests}" for candidate in candidates]))
                for tests, candidates in zip(references, predictions, strict=True)
            ]
        counts.update(outcome for own in outcomes for outcome in own)
        scores = {
            f"pass@{size}": fmean(pass_at(size, len(own), own.count("passed")) for own in outcomes)
            for size in k
            if all(len(own) >= size for own in outcomes)
        }
        return scores, outcomes


_CODE_EVAL = _CodeEval()


@contextmanager
def running_code(
    seconds: float = CodeRunner.seconds, memory_gb: float = CodeRunner.memory_gb
) -> Iterator[Counter[str]]:
    """Load and evaluate code tasks inside this. It is no sandbox. It yields the count of programs by outcome."""
    import evaluate  # type: ignore[import-untyped]

    counts, load = Counter[str](), evaluate.load

    def load_ours(path: str, *args: Any, **kwargs: Any) -> Any:
        return _CODE_EVAL if path == "code_eval" else load(path, *args, **kwargs)

    _CODE_EVAL.active.append((CodeRunner(seconds, memory_gb), counts))
    evaluate.load = load_ours
    try:
        yield counts
    finally:
        evaluate.load = load
        _CODE_EVAL.active.pop()


def uses_our_runner(task: Any) -> bool:
    """A few of the harness's tasks run code in ways of their own."""
    graders = [task.config.process_results, *(entry["metric"] for entry in task.config.metric_list or ())]
    return any(value is _CODE_EVAL for grader in graders for value in getattr(grader, "__globals__", {}).values())
