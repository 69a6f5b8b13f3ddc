"""The JSON file that `test` writes, and the comparison of two."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lit_dlm.data.questions import Question
from lit_dlm.errors import UserError, require
from lit_dlm.evaluation.metrics import Sums, add_up
from lit_dlm.evaluation.outcomes import PLAIN, Outcome, figures
from lit_dlm.evaluation.statistics import paired_interval, standard_error
from lit_dlm.storage.atomic import replacing
from lit_dlm.storage.formats import FORMAT_VERSION
from lit_dlm.storage.integrity import read_json

RESULTS_FILE = "results.json"


class Difference(NamedTuple):
    measure: str
    first: float
    second: float
    low: float  # of the 95% interval of second − first
    high: float


def summarise(
    questions: Sequence[Question], by_seed: Mapping[int, Sequence[Outcome]], losses: Sequence[Sums]
) -> dict[str, Any]:
    """The figures, their spread over the seeds, and a record of each example."""
    examples = []
    for place, (question, loss) in enumerate(zip(questions, losses, strict=True)):
        outcomes = {seed: outcomes[place] for seed, outcomes in by_seed.items()}
        answers = [
            {"seed": seed, "correct": outcome.correct[sample] if outcome.correct else None, **asdict(answer)}
            for seed, outcome in outcomes.items()
            for sample, answer in enumerate(outcome.answers)
        ]
        sums = add_up([*(outcome.sums for outcome in outcomes.values()), loss])
        examples.append({"index": question.index, "input": question.record, "answers": answers, "sums": sums})
    each = [figures(outcome.sums for outcome in outcomes) for outcomes in by_seed.values()]
    pooled = figures(example["sums"] for example in examples)  # type: ignore[misc]
    errors = {name: 2 * standard_error([found[name] for found in each if name in found]) for name in pooled}
    return {
        "figures": pooled,
        "two_standard_errors": {name: error for name, error in errors.items() if math.isfinite(error)},
        "by_seed": dict(zip(map(str, by_seed), each, strict=True)),
        "examples": examples,
    }


def write_results(path: Path, results: Mapping[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **strict_json(results)}) + "\n")


def read_results(path: Path) -> dict[str, Any]:
    """A file of `test`, or the folder that holds it."""
    path = path / RESULTS_FILE if path.is_dir() else path
    require(path.is_file(), f"There is no file {path}.")
    try:
        results = read_json(path)
    except ValueError as error:
        raise UserError(f"{path} is not a result of `test`. {error}") from error
    ours = isinstance(results, dict) and {"format_version", "fingerprint", "by_seed", "examples"} <= results.keys()
    require(ours, f"{path} is not a result of `test`.")
    require(results["format_version"] == FORMAT_VERSION, f"{path} is from a later lit-dlm: upgrade it.")
    return results


def compare(first: Mapping[str, Any], second: Mapping[str, Any]) -> Iterator[Difference]:
    """Of each measure that both results have."""
    sides = first["examples"], second["examples"]
    counts = " and ".join(f"{len(side):,}" for side in sides)
    require(len(sides[0]) == len(sides[1]), f"A paired comparison needs the same examples, and these have {counts}.")
    for ours, theirs in zip(*sides, strict=True):
        require(
            ours["input"] == theirs["input"], f"The results differ in example {ours['index']}, so they do not pair."
        )
    for name in dict.fromkeys(name for example in sides[0] for name in example["sums"]):
        a, b = (np.array([example["sums"].get(name, (0, 0)) for example in side], dtype=float) for side in sides)
        if a[:, 1].sum() and b[:, 1].sum() and not name.startswith(PLAIN):
            yield Difference(name, a[:, 0].sum() / a[:, 1].sum(), b[:, 0].sum() / b[:, 1].sum(), *paired_interval(a, b))


def strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if hasattr(value, "tolist"):
        return strict_json(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
