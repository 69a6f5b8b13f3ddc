"""An export's README.md. It states only what the model and its run folder record."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from tabulate import tabulate

from lit_dlm.analysis.runs import read_run
from lit_dlm.config.arguments import run_folder_of
from lit_dlm.config.files import read_config
from lit_dlm.escaping import for_markdown, for_table_cell
from lit_dlm.evaluation.results import RESULTS_FILE, read_results
from lit_dlm.methods.base import Method
from lit_dlm.methods.exporting import Export
from lit_dlm.program import package_version
from lit_dlm.runs.folder import CONFIG_FILE, LOG_FOLDER
from lit_dlm.storage import formats
from lit_dlm.storage.sources import Source

log = logging.getLogger(__name__)

CARD_FILE = "README.md"
HEADER = "---\npipeline_tag: text-generation\ntags:\n- lit-dlm\n---"
TRAINING_DATA = ("train", "val", "max_length", "batch_size")


def model_card(title: str, model: Method, export: Export, source: Source, dtype: str) -> str:
    run = _own_run(source.name)
    parts = [
        HEADER,
        f"# {for_table_cell(title)}",
        export.summary,
        f"Exported in {dtype} by lit-dlm {package_version()}. "
        "The licence of the weights that it started from is not recorded here: check it before you share these.",
        *_usage(model, export),
        *_settings(source, run),
        *_results(model, source, run),
    ]
    return "\n\n".join(parts) + "\n"


def _own_run(name: str) -> Path | None:
    """A run's figures are not about a checkpoint that the user has put aside in it."""
    path = Path(name).expanduser().resolve()
    run = run_folder_of(str(path))
    return run if run and path in (run, run / formats.MODEL_FOLDER, run / formats.LAST_CHECKPOINT) else None


def _usage(model: Method, export: Export) -> Iterator[str]:
    yield from ("## Use", export.usage)
    if export.commands:
        yield for_markdown(export.commands("path/to/this/folder"))
    yield from (f"**Warning.** {warning}" for warning in export.warnings)
    yield "`lit_dlm.load` opens this folder too."
    extras = {
        "chat_template_kwargs": model.chat_template_kwargs,
        "tools": model.tools,
        "stop_strings": list(export.sampler.stop_strings),
    }
    if given := {name: value for name, value in extras.items() if value}:
        yield "It applies these settings by itself. Any other program has to be given them:"
        yield _block(given)


def _settings(source: Source, run: Path | None) -> Iterator[str]:
    if source.method is None:
        return
    settings = {"model": source.method}
    if run is not None:
        data = read_config(run / CONFIG_FILE)["data"]
        settings["data"] = {key: data[key] for key in TRAINING_DATA if data.get(key) is not None}
    yield "## Settings"
    yield "Of the model that was exported" + (f", saved at training step {source.step:,}:" if source.step else ":")
    yield _block(settings)


def _results(model: Method, source: Source, run: Path | None) -> Iterator[str]:
    yield "## Results"
    found = [*_validation(run, source.step), *_tests(run, model)] if run else []
    if not found:
        yield "None were recorded with this model."
        return
    yield "lit-dlm measured these before the export, with its own decoding. They were not measured on these files."
    yield from found


def _validation(run: Path, step: int) -> Iterator[str]:
    if not (run / LOG_FOLDER).is_dir():
        return
    logged = read_run(run).filter(regex="^val/").dropna(how="all")
    # The log of a run that was killed can be ahead of its weights.
    logged = logged[logged.index <= step]
    if len(logged):
        yield f"### Last validation, at step {logged.index[-1]:,}"
        yield _table({str(tag).removeprefix("val/"): value for tag, value in logged.iloc[-1].dropna().items()}, {})


def _tests(run: Path, model: Method) -> Iterator[str]:
    own = model.settings()
    for file in sorted(run.glob(f"tests/*/{RESULTS_FILE}")):
        results = read_results(file)
        tested = results["settings"]
        if (results["weights"], tested["class_path"]) != (model.start_fingerprint, own["class_path"]):
            log.warning(f"{file} is of other weights or another method, so the card leaves it out.")
            continue
        yield f"### Test on {for_table_cell(str(results['data']))}"
        yield (
            f"Examples: {len(results['examples']):,}. Seeds: {len(results['by_seed'])}."
            + " ± is 2 standard errors over the seeds." * bool(results["two_standard_errors"])
        )
        yield _table(results["figures"], results["two_standard_errors"])
        changed = {
            name: value
            for name, value in tested["init_args"].items()
            if name == "sampler" or (name != "backbone" and value != own["init_args"].get(name))
        }
        yield "Decoded with:"
        yield _block({"class_path": tested["class_path"], "init_args": changed})


def _table(figures: Mapping[str, float | None], errors: Mapping[str, float]) -> str:
    rows = []
    for name, value in figures.items():
        shown = "not finite" if value is None else f"{value:.4g}" + (f" ± {errors[name]:.2g}" if name in errors else "")
        rows.append((for_table_cell(name), shown))
    return tabulate(rows, ("Measure", "Value"), "github", disable_numparse=True)


def _block(settings: Mapping[str, Any]) -> str:
    return for_markdown(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).rstrip("\n"))
