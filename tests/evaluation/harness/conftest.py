from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

collect_ignore_glob = [] if find_spec("lm_eval") else ["*.py"]

FOLDERS = ("arc", "gsm8k", "humaneval", "mbpp", "longbench2", "gpqa", "cruxeval")


@cache
def few_tasks():
    import lm_eval.tasks

    root = Path(lm_eval.tasks.__file__).parent
    return lm_eval.tasks.TaskManager(include_path=[root / name for name in FOLDERS], include_defaults=False)


@pytest.fixture(autouse=True)
def small_index(monkeypatch, tmp_path):
    """The whole index takes ten seconds to read."""
    monkeypatch.setattr("lit_dlm.evaluation.harness.tasks.task_manager", few_tasks)
    monkeypatch.chdir(tmp_path)
