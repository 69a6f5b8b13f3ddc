"""`test`: answer the questions under each seed, score their references, and store and show the result."""

import logging
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from tqdm.auto import tqdm

from lit_dlm import ranks
from lit_dlm.config.arguments import run_folder_of
from lit_dlm.config.parsed import Parsed
from lit_dlm.console import print_figures
from lit_dlm.data.questions import Question
from lit_dlm.digests import digest
from lit_dlm.errors import SharedError, UserError, require
from lit_dlm.evaluation.likelihood import reference_losses
from lit_dlm.evaluation.metrics import Sums
from lit_dlm.evaluation.outcomes import Failure, Outcome
from lit_dlm.evaluation.results import RESULTS_FILE, read_results, summarise, write_results
from lit_dlm.runs.experiment import prediction_fingerprint
from lit_dlm.runs.job import connect, hold_on_first_rank, job
from lit_dlm.runs.setting_up import SetUp, set_up
from lit_dlm.runs.trainers import as_list
from lit_dlm.storage import source_code
from lit_dlm.storage.locks import sole_writer

log = logging.getLogger(__name__)


@job()
def main(args: list[str]) -> dict[str, float]:
    ready = set_up(Parsed(args))
    connect(trainer := ready.decoding_trainer())
    model, questions = ready.model, ready.data.prompts("test")
    seeds = [model.decoding_seed + offset for offset in range(ready.parsed.settings.seeds)]
    fingerprint = _fingerprint(ready, questions)
    output = Path(ready.parsed.settings.output or _default_folder(ready, fingerprint) / RESULTS_FILE)
    description = {
        "model": model.backbone_name,
        "weights": model.start_fingerprint,
        "data": ready.data.test,
        "settings": model.settings(),
    }
    with ExitStack() as held:
        lock = sole_writer(output)
        hold_on_first_rank(held, lock)
        stored = ranks.on_first(lambda: _stored(output, fingerprint))
        if stored and ready.parsed.settings.reuse and stored["code"] == source_code.FINGERPRINT:
            results = stored
        else:
            by_seed = {seed: _answer(ready, trainer, seed) for seed in seeds}
            questions = questions[: len(model.outcomes)]
            results = summarise(questions, by_seed, _losses(ready, questions, seeds[0]))
            ranks.on_first(
                lambda: write_results(
                    output, {"fingerprint": fingerprint, "code": source_code.FINGERPRINT, **description, **results}
                )
            )
    figures = {f"test/{name}": value for name, value in results["figures"].items() if value is not None}
    errors = {f"test/{name}": value for name, value in results["two_standard_errors"].items()}
    if results is not stored:
        _log(
            ready, output.parent if output.name == RESULTS_FILE else output.with_suffix(".tensorboard"), figures, errors
        )
    print_figures(figures, errors)
    if errors:
        log.info(f"± is 2 standard errors over {len(seeds)} seeds.")
    log.info(f"The results are in {output}. `compare` sets them beside those of another test.")
    return figures


def _answer(ready: SetUp, trainer: Trainer, seed: int) -> list[Outcome]:
    ready.model.sampler = replace(ready.model.sampler, seed=seed)
    trainer.test(ready.model, ready.data, verbose=False)
    for outcome in ready.model.outcomes:
        if isinstance(failure := outcome.answers[0], Failure):
            raise SharedError(failure.error)
    return ready.model.outcomes


def _losses(ready: SetUp, questions: list[Question], seed: int) -> list[Sums]:
    if not ready.parsed.settings.perplexity or ready.data.replay:
        return [{} for _ in questions]
    # Lightning has taken the model off its device.
    losses = reference_losses(ready.model.to(ready.model.trainer.strategy.root_device), questions, seed)
    quiet = ready.parsed.settings.trainer.enable_progress_bar is False or ranks.rank() > 0
    return list(tqdm(losses, "Scoring", len(questions), leave=False, unit="answer", disable=quiet or None))


def _fingerprint(ready: SetUp, questions: list[Question]) -> str:
    data, settings = ready.data, ready.parsed.settings
    described = [
        prediction_fingerprint(ready.model, ready.trainers.precision, data.replay),
        [data.samples, data.batch_size, settings.seeds, settings.perplexity, settings.trainer.limit_test_batches],
        [(question.record, question.token_ids) for question in questions],
    ]
    return digest(described)


def _default_folder(ready: SetUp, fingerprint: str) -> Path:
    name = str(ready.model.backbone_name)
    home = run_folder_of(name) or Path("runs") / _slug(name)
    return home / "tests" / f"{_slug(Path(str(ready.data.test)).stem)}-{fingerprint[:8]}"


def _slug(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name).strip("-.")[-80:]


def _stored(output: Path, fingerprint: str) -> dict[str, Any] | None:
    """The same test's earlier result, if the file holds one. Anything else in it is refused."""
    remedy = "Name another --output, or delete the file."
    require(not output.is_dir(), f"{output} is a folder: --output names a JSON file.")
    try:
        results = read_results(output) if output.exists() else None
    except UserError as error:
        raise UserError(f"{error} {remedy}") from error
    same = results is None or results["fingerprint"] == fingerprint
    require(same, f"{output} holds the result of another model, settings or data. {remedy}")
    return results and {key: results.get(key) for key in ("code", "figures", "two_standard_errors")}


def _log(ready: SetUp, folder: Path, figures: dict[str, float], errors: dict[str, float]) -> None:
    chosen = ready.trainers.settings["logger"]
    if chosen in (None, True):
        chosen = TensorBoardLogger(folder, name="", version="", default_hp_metric=False)
    for logger in as_list(chosen):
        logger.log_metrics(figures | {f"{name}_two_standard_errors": error for name, error in errors.items()}, step=0)
        logger.finalize("success")
