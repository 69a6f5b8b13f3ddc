"""Each arm of a sweep against its baseline."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lit_dlm.digests import digest
from lit_dlm.evaluation.paired import paired_difference
from lit_dlm.runs.sweeping.file import Setting, Sweep
from lit_dlm.runs.sweeping.points import Point


class Tested(NamedTuple):
    """One setting under one seed."""

    point: Point
    setting: Setting
    figures: Mapping[str, float | None]
    questions: str  # a digest
    sums: dict[str, np.ndarray]  # [questions, 2], of the measures that are made of them

    @classmethod
    def of(
        cls,
        point: Point,
        setting: Setting,
        figures: Mapping[str, Any],
        examples: Sequence[Any],
        measures: Sequence[str],
    ) -> "Tested":
        sums = {name: np.array([one["sums"].get(name, (0, 0)) for one in examples], dtype=float) for name in measures}
        questions = digest([one["input"] for one in examples])
        return cls(point, setting, figures, questions, {name: x for name, x in sums.items() if x[:, 1].sum() > 0})


def differences(sweep: Sweep, settings: Sequence[Setting], tests: Sequence[Tested]) -> pd.DataFrame:
    """A row for each measure of each setting, against the setting that differs from it on the baseline's axis alone."""
    (axis, label), labels, rows = sweep.baseline, [], []

    def by_seed(wanted: Mapping[str, str]) -> dict[int, Tested]:
        return {test.point.seed: test for test in tests if test.setting.labels == wanted}

    for measure in sweep.measures:
        for setting in (setting for setting in settings if setting.labels[axis] != label):
            baseline, arm = by_seed({**setting.labels, axis: label}), by_seed(setting.labels)
            pairs = [(baseline[seed], arm[seed]) for seed in sweep.seeds if seed in baseline and seed in arm]
            if pairs := [pair for pair in pairs if all(measure in test.figures for test in pair)]:
                labels.append(setting.labels)
                rows.append({"measure": measure, **_compare(pairs, measure)})
    # The axes are the index, so that they may have any name.
    return pd.DataFrame(rows, pd.MultiIndex.from_frame(pd.DataFrame(labels, columns=list(sweep.grid))))


def _compare(pairs: Sequence[tuple[Tested, Tested]], measure: str) -> dict[str, Any]:
    """On the seeds whose measure is a number in both arms. If there are none, the difference is NaN."""
    finite = [pair for pair in pairs if not any(pd.isna(test.figures[measure]) for test in pair)]
    sides = list(zip(*(finite or pairs), strict=True))
    first, second = (side[0] for side in sides)
    # Questions that change with the seed are part of the seeds' spread.
    by_question = bool(finite) and all(
        measure in x.sums and x.questions == side[0].questions for side in sides for x in side
    )
    baseline, arm = (
        np.array([test.sums[measure] if by_question else [(test.figures[measure], 1)] for test in side], dtype=float)
        for side in sides
    )
    same_model, same_questions = first.point is second.point, first.questions == second.questions
    found = paired_difference(baseline, arm, same_model=same_model, same_questions=same_questions)
    decoding = {flag.partition("=")[0][2:] for flag in {*first.setting.decoding} ^ {*second.setting.decoding}}
    return {
        "baseline": float(np.array([test.figures[measure] for test in sides[0]], dtype=float).mean()),
        **found._asdict(),
        "verdict": found.verdict,
        "seeds": len(finite),
        "questions": arm.shape[1] if by_question else 0,
        "changed": ", ".join([*_changed(first.point.config, second.point.config), *sorted(decoding)]),
    }


def _changed(first: Any, second: Any, key: str = "") -> Iterator[str]:
    """The keys in which two resolved configs differ. Another class counts as one change."""
    if isinstance(first, dict) and isinstance(second, dict) and first.get("class_path") == second.get("class_path"):
        for name in dict.fromkeys([*first, *second]):
            below = key if name == "init_args" else f"{key}.{name}".lstrip(".")
            yield from _changed(first.get(name), second.get(name), below)
    elif first != second and key != "trainer.default_root_dir":
        yield key
