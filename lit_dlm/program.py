"""The program's name, version and commands, and this process's place in its job. It imports nothing heavy."""

import os
import shlex
import shutil
import sys
import sysconfig
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

#: Each command, which is a module in `cli.commands`, and its line of help.
COMMANDS = {
    "plan": "Estimate a config's parameters, memory, steps and GPU-hours",
    "prepare": "Fetch a config's models and tokenise its data, so that `fit` works offline",
    "fit": "Train a model, or resume its run",
    "validate": "Measure a model's loss or bound on validation data",
    "test": "Answer questions, and report accuracy and speed",
    "predict": "Answer prompts into a JSON Lines file",
    "answer": "Answer every turn of recorded conversations, as training data for a drafter",
    "generate": "Stream an answer, or chat, and watch how it is decoded",
    "serve": "Serve a model over the OpenAI API",
    "compare": "Set two results of `test` side by side, with paired bootstrap intervals",
    "harness": "Run tasks or a paper's suite of the lm-evaluation-harness",
    "mteb": "Run embedding tasks of MTEB",
    "sweep": "Train and test a grid of settings, into a table and a figure",
    "export": "Write a model for transformers or a server, with a model card",
    "demo": "Train and compare the methods on the built-in task",
}


def program(*arguments: object) -> str:
    """The line for a shell that runs us with these arguments, started as the user has started us."""
    script = Path(sys.argv[0]).name
    if script == "lit-dlm":
        return installed(script, *arguments)
    start = [sys.argv[0]] if script == "main.py" else ["-m", "lit_dlm"]
    return shlex.join([sys.orig_argv[0], *start, *map(str, arguments)])


def installed(script: str, *arguments: object) -> str:
    """The line that runs a script of this environment, also if the environment is not activated."""
    path = Path(sysconfig.get_path("scripts"), script)
    is_hidden = path.exists() and shutil.which(script) != str(path)
    return shlex.join(map(str, [path if is_hidden else script, *arguments]))


def package_version() -> str:
    try:
        return version("lit-dlm")
    except PackageNotFoundError:
        return "not installed"


def is_first_process() -> bool:
    """By the environment, which knows before the ranks have met."""
    # torchrun numbers the nodes in an order of its own, also under srun.
    names = ("RANK",) if "RANK" in os.environ else ("NODE_RANK", "SLURM_PROCID")
    return all(os.environ.get(name, "0") == "0" for name in ("LOCAL_RANK", *names))
