"""Run tasks of the lm-evaluation-harness on one device, with TPF and speed beside accuracy.

The model is named and set as for `test`: --ckpt_path, --config, --model.sampler.threshold 0.8, --trainer.precision.
"""

import logging
import re
from argparse import ArgumentTypeError, Namespace
from dataclasses import replace
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lit_dlm.cli.flags import Flags, boolean
from lit_dlm.config.files import bundled_configs, locate_config, read_config
from lit_dlm.digests import digest
from lit_dlm.errors import explain_out_of_memory, require
from lit_dlm.evaluation.code_runner import CodeRunner
from lit_dlm.runs.experiment import prediction_fingerprint
from lit_dlm.runs.setting_up import set_up_on_device
from lit_dlm.storage import source_code
from lit_dlm.storage.locks import sole_writer

if TYPE_CHECKING:
    from lit_dlm.evaluation.harness.suite import Suite

log = logging.getLogger(__name__)

#: What goes to the parser of `test`. Its other flags would do nothing here.
MODEL_FLAGS = ("--ckpt_path", "--config", "--model", "--trainer", "--seed_everything", "--trust_classes")
#: The sampler's settings that tasks have too. On the command line they beat the task's.
TASK_SETTINGS = ("max_new_tokens", "temperature", "top_k", "top_p")


def main(args: list[str]) -> None:
    options, model_arguments = (parser := _parser()).parse_known_args(args[1:])
    # Only now, so that --help works without the extra.
    from lit_dlm.evaluation.harness import HarnessLM, report, running_code, table, tasks
    from lit_dlm.evaluation.harness.running import run_entry

    for flag in (argument for argument in model_arguments if argument.startswith("--")):
        if not flag.startswith(MODEL_FLAGS):
            require(not flag.startswith("--data"), f"`harness` has no {flag}: a task's rows come from --source.")
            parser.refuse(flag)
    runner, suite = CodeRunner(options.code_seconds, options.code_memory_gb), _suite(options)
    for name, entry in suite.tasks.items():
        tasks.find(name, entry)  # A misspelt name should not wait for the model to load.
        report.describe(name, entry)
    ready = set_up_on_device(model_arguments)
    model, given = ready.model, {key: getattr(ready.model.sampler, key) for key in _named_settings(model_arguments)}
    entries = {name: replace(entry, **given) for name, entry in suite.tasks.items()}
    models = {
        name: HarnessLM(model, batch_size=suite.batch_size, draws=options.draws, overlong=entry.overlong)
        for name, entry in entries.items()
    }
    settings = {
        "model, sampler, seed or precision": prediction_fingerprint(model, ready.trainers.precision, False),
        "device": torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type,
        "batch_size": suite.batch_size,
        "scoring": next(iter(models.values())).options,
        "code_limits": vars(runner),
        "lm_eval": version("lm_eval"),
        **{f"task {name}": report.describe(name, entry) for name, entry in entries.items()},
    }
    stem = Path(options.suite or next(iter(entries))).stem
    output = Path(options.output or f"runs/harness/{stem}-{digest(settings, 8)}.json").expanduser()
    about = {"model": model.settings(), "seed": model.decoding_seed, "precision": ready.trainers.precision}
    output.parent.mkdir(parents=True, exist_ok=True)
    with sole_writer(output), running_code(runner.seconds, runner.memory_gb) as outcomes:
        results = report.Report(output, settings)
        if results.tasks:
            log.info(f"{output} has {len(results.tasks)} of the {len(entries)} tasks already.")
            source_code.warn_if_other(output, (task.get("code") for task in results.tasks.values()))
        # All of them first, so that missing data shows before hours of decoding.
        waiting = [name for name in entries if name not in results.tasks]
        loaded = {name: tasks.load(name, entries[name], run_code=options.run_code) for name in waiting}
        for name in waiting:
            log.info(f"Evaluating {name}.")
            outcomes.clear()
            with explain_out_of_memory(f"evaluating {name}", "--batch_size or --shots"):
                result = results.tasks[name] = run_entry(models.pop(name), entries[name], loaded.pop(name))
            result["figures"] |= {f"programs_{outcome}": count for outcome, count in outcomes.items()}
            result["code"] = source_code.FINGERPRINT
            results.write(**about)
        means = table.average(entries, results.tasks) if options.suite and len(entries) > 1 else {}
        if means:
            results.write(**about, average=means)
    print(table.table(entries, results.tasks, means))
    if suite.lacks:
        log.info(f"The suite lacks {suite.lacks}.")
    log.info(f"The results are in {output}.")


def _suite(options: Namespace) -> "Suite":
    """The suite or the named tasks, under the command line's settings."""
    from lit_dlm.evaluation.harness.suite import Entry, Suite

    require(options.suite or options.tasks, "There is nothing to evaluate: give --tasks or --suite.")
    names = [name.strip() for name in (options.tasks or "").split(",") if name.strip()]
    require(names or options.suite, "--tasks names no task.")
    if options.suite:
        bundled = bundled_configs() / "suites" / f"{options.suite}.yaml"
        path = bundled if bundled.is_file() else locate_config(options.suite)
        suite = Suite.from_config(read_config(path), str(path))
    else:
        suite = Suite({name: Entry() for name in names})
    sources, shots = dict(options.source), dict(options.fewshot_source)
    entries = {name: entry for name, entry in suite.tasks.items() if name in names or not names}
    for name in (*names, *sources, *shots):
        require(name in entries, f"{name} is not among the tasks: {', '.join(entries or suite.tasks)}.")
    for name, entry in entries.items():
        given = {key: getattr(options, key) for key in ("shots", "limit", "chat", "overlong", "encoding")}
        given |= {"source": sources.get(name), "fewshot_source": shots.get(name)}
        entries[name] = replace(entry, **{key: value for key, value in given.items() if value is not None})
    batch_size = suite.batch_size if options.batch_size is None else options.batch_size
    require(batch_size >= 1, f"batch_size must be at least 1, not {batch_size}.")
    return replace(suite, tasks=entries, batch_size=batch_size)


def _named_settings(arguments: list[str]) -> list[str]:
    """Which of `TASK_SETTINGS` the command line sets, by a flag of their own or inside the sampler's value."""
    text = " ".join(
        f"{flag} {value}" for flag, value in pairwise([*arguments, ""]) if re.match(r"--model\..*sampler", flag)
    )
    return [key for key in TASK_SETTINGS if re.search(rf"\b{key}\b", text)]


def _assignment(text: str) -> tuple[str, str]:
    task, _, source = text.partition("=")
    if not (task and source):
        raise ArgumentTypeError(f"write TASK=FILE, not {text!r}")
    return task, source


def _parser() -> Flags:
    usage = "%(prog)s --ckpt_path MODEL (--tasks NAMES | --suite SUITE) [--model.key value ...] [options]"
    parser = Flags("harness", __doc__, usage=usage)
    switch: dict[str, Any] = {"type": boolean, "nargs": "?", "const": True, "metavar": "true|false"}
    source: dict[str, Any] = {"type": _assignment, "action": "append", "default": [], "metavar": "TASK=FILE"}
    number: dict[str, Any] = {"type": int, "metavar": "N"}
    limit: dict[str, Any] = {"type": float, "metavar": "X"}
    add = parser.add_argument
    add("--tasks", metavar="NAMES", help="Tasks, groups, tags or task files, with commas. With --suite, a part of it.")
    add("--suite", help="A file, or the name of one in configs/suites/, such as efficient_dlm.")
    add("--limit", "--data.limit", **number, help="Take only the first N examples of each task.")
    add("--output", metavar="FILE", help="The JSON file to write or continue. By default one in runs/harness/.")
    add("--batch_size", "--data.batch_size", **number, help="Rows decoded at once. Default: the suite's, or 16.")
    add("--draws", **number, help="Monte-Carlo draws for each block of a diffusion bound. Default: the method's.")
    add("--shots", **number, help="In place of each task's own number.")
    add("--chat", **switch, help="Use the chat template.")
    add("--overlong", choices=("refuse", "cut_start", "cut_middle"), help="For prompts beyond the context.")
    add("--source", **source, help="Read a task's rows from here, in place of the Hub. May be repeated.")
    add("--fewshot_source", **source, help="Likewise its shots.")
    add("--encoding", "--data.encoding", help="Of those files, such as cp1252, if it is not UTF-8, -16 or -32.")
    add("--run_code", **switch, default=False, help="Let tasks run generated code. This is no sandbox.")
    add("--code_seconds", **limit, default=CodeRunner.seconds, help="For each program. Default: %(default)g.")
    add("--code_memory_gb", **limit, default=CodeRunner.memory_gb, help="For each program. Default: %(default)g.")
    return parser
