"""How this process was started. It imports nothing heavy."""

import os
import sys


def program() -> str:
    """What the user typed to get here."""
    return "python main.py" if sys.argv[0].endswith("main.py") else "lit-dlm"


def is_first_process() -> bool:
    """By the environment, which knows before the ranks have met."""
    # torchrun numbers the nodes in an order of its own, also under srun.
    names = ("RANK",) if "RANK" in os.environ else ("NODE_RANK", "SLURM_PROCID")
    return all(os.environ.get(name, "0") == "0" for name in ("LOCAL_RANK", *names))
