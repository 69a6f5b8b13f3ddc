"""The program's name and commands, and this process's place in its job. It imports nothing heavy."""

import os
import sys

#: Each command, which is a module in `cli.commands`, and its line of help.
COMMANDS = {
    "plan": "Estimate a config's parameters, memory, steps and GPU-hours",
    "prepare": "Fetch a config's models and tokenise its data, so that `fit` works offline",
    "fit": "Train a model, or resume its run",
    "validate": "Measure a model's loss or bound on validation data",
    "test": "Answer questions, and report accuracy and speed",
    "predict": "Answer prompts into a JSON Lines file",
    "generate": "Stream an answer, or chat, and watch how it is decoded",
    "compare": "Set two results of `test` side by side, with paired bootstrap intervals",
    "harness": "Run tasks or a paper's suite of the lm-evaluation-harness",
    "mteb": "Run embedding tasks of MTEB",
    "sweep": "Train and test a grid of settings, into a table and a figure",
    "export": "Write a model for transformers or a server, with a model card",
    "demo": "Train and compare the methods on the built-in task",
}


def program() -> str:
    """What the user typed to get here."""
    return "python main.py" if sys.argv[0].endswith("main.py") else "lit-dlm"


def is_first_process() -> bool:
    """By the environment, which knows before the ranks have met."""
    # torchrun numbers the nodes in an order of its own, also under srun.
    names = ("RANK",) if "RANK" in os.environ else ("NODE_RANK", "SLURM_PROCID")
    return all(os.environ.get(name, "0") == "0" for name in ("LOCAL_RANK", *names))
