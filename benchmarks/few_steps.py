"""How much of what few steps cost Sigma does PDD recover? `python benchmarks/few_steps.py [flags for PDD's fit]`.

On the hard setting of the built-in task, where every word of an answer is graded. Guidance and score temperature
are tuned on the validation problems for each way of sampling, and all figures are from the test problems.
"""

import argparse
import json
import logging
import statistics
from itertools import product
from pathlib import Path
from typing import Any

import lit_dlm
from lit_dlm.cli.commands import fit
from lit_dlm.console import set_up_console
from lit_dlm.methods.base import Method

FEW, MANY = "teacher, 4 steps", "teacher, 32 steps"
IMITATED = "teacher, 32 steps, no self-conditioning"  # what the student is trained on
GRIDS = {
    FEW: ({"steps": 4}, (1, 1.5, 2, 3), (0.7, 0.8, 0.9, 1.0)),
    MANY: ({"steps": 32}, (2, 3, 4), (0.3, 0.5, 0.7)),
    IMITATED: ({"steps": 32, "self_conditioning": False}, (2, 3, 4), (0.3, 0.5, 0.7)),
}


def accuracy(model: Method, split: str, **settings: Any) -> float:
    data = lit_dlm.DataModule(test=f"builtin:word_problems_hard:{split}")
    data.attach(model.codec, model.context_length, seed=0)
    logging.disable(logging.WARNING)
    questions = data.prompts("test")
    answers = model.generate([question.token_ids for question in questions], batch_size=128, **settings)
    logging.disable(logging.NOTSET)
    return statistics.mean(
        bool(q.pattern and q.pattern.fullmatch(a.text.strip())) for q, a in zip(questions, answers, strict=True)
    )


def tune(teacher: Method, file: Path) -> dict[str, dict[str, Any]]:
    """The best settings for each way of sampling. They are kept in the teacher's run folder."""
    if not file.exists():
        best = {}
        for name, (fixed, weights, temperatures) in GRIDS.items():
            tried = [{**fixed, "guidance": w, "score_temperature": tau} for w, tau in product(weights, temperatures)]
            scores = [accuracy(teacher, "val", seed=0, **settings) for settings in tried]
            best[name] = tried[scores.index(max(scores))]
            print(f"{name}: {best[name]}, from {[round(score, 2) for score in scores]}", flush=True)
        file.write_text(json.dumps(best))
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    set_up_console()
    folder = fit.main(["fit", "--config", "tiny/sigma_hard"]).path
    teacher = lit_dlm.load(folder, device="cpu")
    best = tune(teacher, folder / "tuned_samplers.json")
    steering = [f"--model.{key}={best[IMITATED][key]}" for key in ("guidance", "score_temperature")]
    rows: dict[str, list[float]] = {}
    for seed in range(arguments.seeds):
        run = fit.main(["fit", "--config", "tiny/pdd_hard", f"--seed_everything={seed}", *steering, *flags])
        found = {name: accuracy(teacher, "test", seed=seed, **settings) for name, settings in best.items()}
        student = found["student, 4 steps"] = accuracy(lit_dlm.load(run.path, device="cpu"), "test", seed=seed)
        found["share recovered"] = (student - found[FEW]) / (found[MANY] - found[FEW])
        print(f"Seed {seed}: {found}", flush=True)
        for name, value in found.items():
            rows.setdefault(name, []).append(value)
    for name, values in rows.items():
        print(f"{name:<42}{statistics.mean(values):6.1%}   {', '.join(f'{value:.1%}' for value in values)}")


if __name__ == "__main__":
    main()
