"""Building the harness's tasks as an entry wants them, on the Hub's data or on a source of ours."""

import difflib
import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml
from lm_eval.utils import apply_template

from lit_dlm.data.readers.options import ReadOptions
from lit_dlm.data.readers.sources import open_source
from lit_dlm.errors import UserError, first_line, require
from lit_dlm.evaluation.harness.code_eval import uses_our_runner
from lit_dlm.evaluation.harness.suite import Entry

SAMPLING = ("temperature", "top_k", "top_p")

# Advice on the harness's own command line, given for every task that brings its rows.
logging.getLogger("lm_eval.api.task").addFilter(lambda record: "Custom kwargs can be" not in record.getMessage())


@cache
def task_manager() -> TaskManager:
    """It reads all the harness's task files, which takes ten seconds or more."""
    return TaskManager()


def find(name: str, entry: Entry) -> Any:
    """The harness's record of a task, group or tag, or of a task file."""
    if entry.prompt is not None:
        config = {"task": name, "doc_to_text": "prompt", "doc_to_target": "", "generation_kwargs": {"until": []}}
        return TaskIndex.entry_from_config(config)
    if name.endswith((".yaml", ".yml")):
        require(Path(name).is_file(), f"There is no task file {name}.")
        with _explained(name):
            found = TaskIndex.entry_from_path(Path(name))
        require(found, f"{name} defines no task or group of the harness.")
        found.cfg = load_yaml(name, resolve_func=False)
    elif (found := task_manager().task_index.get(name)) is None:
        close = difflib.get_close_matches(name, task_manager().all_tasks)
        raise UserError(f"The harness has no task {name!r}." + f" Close to it: {', '.join(close)}." * bool(close))
    require(
        entry.source is None or found.kind is Kind.TASK,
        f"{name} is not a single task with a data set, so it cannot read {entry.source}: name its tasks one by one.",
    )
    return found


def load(name: str, entry: Entry, *, run_code: bool) -> dict[str, Any]:
    """What the harness's `evaluate` takes: `tasks` and `groups` by name. Call it inside `running_code`."""
    found, overrides = find(name, entry), dict(entry.config or {})
    if entry.source is not None:
        overrides |= _own_data(found.cfg | overrides, entry, name)
    seed_as_the_harness_does()
    with _explained(name, "" if entry.source else "If its data is out of reach, give a file with --source."):
        registry = {} if found.kind is Kind.TASK else task_manager().task_index
        # The public `load` takes changes to a task only as a whole new config.
        built = TaskFactory().build(found, overrides=overrides, registry=registry)
        loaded = TaskManager(include_defaults=False).load(built)
    for task in loaded["tasks"].values():
        _configure(task, entry)
        if entry.is_graded and getattr(task, "UNSAFE_CODE", False):
            require(uses_our_runner(task), f"{name} runs generated code in its own way, outside our limits.")
            require(run_code, f"{name} runs generated code, and not in a sandbox: allow that with --run_code true.")
    return loaded if entry.is_graded else {"tasks": loaded["tasks"]}


def seed_as_the_harness_does() -> None:
    """So that shots and shuffled choices are those of its own command line."""
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)


@contextmanager
def _explained(name: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A task is a program, and fetches data: its errors have no common base.
        raise UserError(f"{name} cannot be loaded ({type(error).__name__}: {first_line(error)}). {advice}") from error


def _configure(task: Any, entry: Entry) -> None:
    task.set_config("num_fewshot", (task.config.num_fewshot or 0) if entry.shots is None else entry.shots)
    task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    if task.config.output_type == "generate_until":
        settings = {key: getattr(entry, key) for key in SAMPLING} | {"max_gen_toks": entry.max_new_tokens}
        settings["do_sample"] = None if entry.temperature is None else entry.temperature > 0
        given = {key: value for key, value in settings.items() if value is not None}
        task.set_config("generation_kwargs", {**task.config.generation_kwargs, **given})
    if entry.source and task.config.process_docs:
        # Called for the prompts and again for grading. Without a cache on disk, GPQA would shuffle its choices anew.
        task.config.process_docs = cache(task.config.process_docs)
    if not entry.is_graded:
        task.process_results = lambda doc, results: {}


def _own_data(config: dict[str, Any], entry: Entry, name: str) -> dict[str, Any]:
    """The changes to a task's config that make it read the entry's sources."""
    assert entry.source is not None
    shots = config.get("num_fewshot") if entry.shots is None else entry.shots
    options = ReadOptions(encoding=entry.encoding)
    splits = {
        "test": _prompts(entry.source, options, entry.prompt, entry.limit)
        if entry.prompt
        else _table(entry.source, options)
    }
    fewshot = config.get("fewshot_config") or {}
    shot_split = None
    if entry.fewshot_source or not fewshot.get("samples"):
        # Left alone, the harness would draw shots from the rows that it tests, answers and all.
        require(entry.fewshot_source or not shots, f"{name} takes {shots} shots: give a fewshot_source, or 0 shots.")
        shot_split = fewshot.get("split") or "fewshot"
        require(shot_split != "test" or not entry.fewshot_source, f"{name} takes its shots from the rows it tests.")
        splits.setdefault(shot_split, _table(entry.fewshot_source, options) if entry.fewshot_source else splits["test"])
        count = len(splits[shot_split])
        require((shots or 0) <= count, f"{name} takes {shots} shots, but {entry.fewshot_source} has {count} rows.")
    return {
        "custom_dataset": lambda **_: splits,
        "dataset_kwargs": None,
        "training_split": None,
        "validation_split": None,
        "test_split": "test",
        "fewshot_split": shot_split,
    }


def _table(source: str, options: ReadOptions) -> Any:
    rows = list(open_source(source, options).rows(as_prompts=False))
    require(rows, f"{source} has no rows.")
    for record, where in rows:
        # A table would fill the gap with None, which a template then writes into the prompt.
        odd = sorted(record.keys() ^ rows[0].record.keys())
        require(not odd, f"{where}: its fields differ from the first row's in {', '.join(odd)}.")
    with _explained(source, "Each field must have one type in all rows."):
        return datasets.Dataset.from_list([row.record for row in rows])


def _prompts(source: str, options: ReadOptions, template: str, limit: int | None) -> Any:
    prompts = []
    for record, where in islice(open_source(source, options).rows(as_prompts=True), limit):
        with _explained(where):
            prompts.append(apply_template(template, record))
    require(prompts, f"{source} has no rows.")
    return datasets.Dataset.from_dict({"prompt": prompts})
