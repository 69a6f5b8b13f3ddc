"""Run embedding tasks of MTEB, and give their means by category."""

import json
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from jsonargparse import Namespace
from tabulate import tabulate

from lit_dlm.config.arguments import extract
from lit_dlm.config.files import locate_config, read_config
from lit_dlm.config.parser import Parser
from lit_dlm.config.spelling import suggesting
from lit_dlm.data.readers.options import ReadOptions
from lit_dlm.errors import UserError, explain_out_of_memory, require
from lit_dlm.evaluation.mteb.results import Results
from lit_dlm.methods.base import Method
from lit_dlm.methods.loading import load
from lit_dlm.program import program
from lit_dlm.storage import source_code
from lit_dlm.storage.atomic import writing
from lit_dlm.storage.locks import sole_writer

log = logging.getLogger(__name__)

Dtype = Literal["float32", "bfloat16", "float16"]


def main(args: list[str]) -> None:
    settings = _parse(args[1:])
    # Imported late, so that --help needs no extra. The encoder comes first: it says how to install that.
    from lit_dlm.evaluation.mteb.files import Folder
    from lit_dlm.evaluation.mteb.tasks import Task
    from lit_dlm.evaluation.mteb_encoder import MTEBEncoder

    # mteb says some things both as a warning and in its log.
    warnings.filterwarnings("ignore", r"The task .* (is superseded by|is currently in beta|has been renamed)")
    names, options = _listed(settings.tasks), ReadOptions(encoding=settings.encoding)
    folders = {name: Folder(path, options) for name, path in _folders(settings).items()}
    languages, splits = _listed(settings.languages), _listed(settings.splits)
    tasks = [Task(name, languages=languages, splits=splits, folder=folders.get(name)) for name in names]
    output = Path(settings.output).expanduser()
    require(not output.is_dir(), f"--output must name a file, but {output} is a folder.")
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    with sole_writer(output):
        results = Results(output)
        waiting = [task for task in tasks if not results.has(task.name, task.definition)]
        model = _load(settings)
        encoder = MTEBEncoder(model, max_length=settings.max_length)
        described = {
            "model": settings.ckpt_path,
            "method": model.settings()["class_path"],
            "dtype": str(model.backbone.dtype).removeprefix("torch."),
            "max_length": encoder.max_length,
            "fingerprint": encoder.mteb_model_meta.revision,
        }
        results.claim(described)
        if len(waiting) < len(tasks):
            log.info(f"{output} has {len(tasks) - len(waiting)} of the {len(tasks)} tasks already.")
            kept = [results.tasks[task.name] for task in tasks if task not in waiting]
            source_code.warn_if_other(output, (entry.get("code") for entry in kept))
        for number, task in enumerate(waiting, 1):
            log.info(f"Running {task.name} ({number} of {len(waiting)}).")
            results.add(task.name, task.run(encoder, settings.batch_size) | {"code": source_code.FINGERPRINT})
        entries = {task.name: results.tasks[task.name] for task in tasks}
        _print(entries, results.means(list(entries)))
    log.info(f"The results are in {output}. The same command with more --tasks adds to them.")


def _parse(args: list[str]) -> Namespace:
    parser = Parser(prog=program("mteb"), description=__doc__, default_env=False)
    add = parser.add_argument
    add("-c", "--config", action="config", help="A suite, or any YAML file with these settings.")
    add("--ckpt_path", type=str | None, help="A run folder, model folder, checkpoint or Hub name.")
    add("--tasks", type=str, nargs="+", help="mteb's names of the tasks.")
    add("--languages", type=str, nargs="+", help="Only subsets wholly in these, such as eng. By default all.")
    add("--splits", type=str, nargs="+", help="Only these splits, such as test. By default each task's own.")
    add("--local", type=str, nargs="+", metavar="TASK=FOLDER", help="Read a task's data from here, not the Hub.")
    add("--encoding", "--data.encoding", type=str | None, help="Of those files, such as cp1252, if it is no Unicode.")
    add("--max_length", type=int | None, help="Cut texts to this many tokens. By default the model's context.")
    add("--batch_size", type=int, default=32, help="Texts in a pass.")
    add("--device", type=str | None, help="By default CUDA if there is one, otherwise the CPU.")
    add("--dtype", type=Dtype | None, help="By default bfloat16 on a GPU that has it, otherwise float32.")
    add("--trust_classes", type=bool, default=False, help="Let --ckpt_path import classes from outside lit_dlm.")
    add("--output", type=str, default="mteb.json", help="The file to write or continue.")
    # Later values win, and the command line has to, wherever --config stands in it.
    configs, flags = extract(args, "--config", "-c")
    with suggesting(parser):
        settings = parser.parse_args([*(f"--config={_as_json(name)}" for name in configs), *flags])
    require(settings.ckpt_path, "There is no model: give --ckpt_path.")
    require(_listed(settings.tasks), "There are no tasks: give --tasks, or --config suites/mteb_efficient_dlm.")
    require(settings.batch_size >= 1, f"batch_size must be at least 1, not {settings.batch_size}.")
    return settings


def _as_json(name: str) -> str:
    config = read_config(locate_config(name))
    for key in ("tasks", "languages", "splits", "local"):
        if isinstance(config.get(key), str):  # as in `splits: test`
            config[key] = [config[key]]
        require(isinstance(config.get(key), list | None), f"{name}: {key} must be a list.")
    return json.dumps(config, default=str)


def _listed(values: list[str] | None) -> list[str]:
    """Commas part names as spaces do, and a name counts once."""
    return list(dict.fromkeys(name for value in values or () for name in value.replace(",", " ").split()))


def _folders(settings: Namespace) -> dict[str, Path]:
    folders = {}
    for pair in settings.local or ():
        name, _, folder = pair.partition("=")
        require(folder, f"--local takes TASK=FOLDER, not {pair}.")
        require(name in _listed(settings.tasks), f"--local names {name}, which is not among the tasks.")
        require(name not in folders, f"--local names {name} twice.")
        folders[name] = Path(folder).expanduser()
    return folders


def _load(settings: Namespace) -> Method:
    if settings.device is not None:
        try:
            torch.zeros(1, device=settings.device).item()
        except (RuntimeError, AssertionError, ImportError) as error:  # by the kind of device
            raise UserError(f"There is no device {settings.device} here: give one such as cpu or cuda:0.") from error
    dtype = settings.dtype and getattr(torch, settings.dtype)
    with explain_out_of_memory("loading the model", "its size or dtype"):
        return load(settings.ckpt_path, device=settings.device, dtype=dtype, trust_classes=settings.trust_classes)


def _print(entries: Mapping[str, Mapping[str, Any]], means: Mapping[str, Any]) -> None:
    """Scores are in points, as papers give them."""
    counts = ("texts", "truncated", "empty")
    rows = [
        [name, 100 * entry["score"], entry["metric"], *(entry[key] for key in counts), entry["data"].partition(":")[0]]
        for name, entry in entries.items()
    ]
    totals = [
        (name, 100 * mean) for name, mean in {**means["categories"], "Mean of categories": means["overall"]}.items()
    ]
    print(tabulate(rows, ["Task", "Score", "Metric", *map(str.title, counts), "Data"], "plain", ".2f", ","), end="\n\n")
    print(tabulate(totals, tablefmt="plain", floatfmt=".2f"))
