"""`validate`: a model's loss or bound on validation data."""

import logging

from lit_dlm.config.arguments import trust_flags
from lit_dlm.config.parsed import Parsed
from lit_dlm.console import print_figures, suggest
from lit_dlm.errors import explain_out_of_memory
from lit_dlm.runs.job import connect, job
from lit_dlm.runs.setting_up import set_up
from lit_dlm.training.steps import check_precision

log = logging.getLogger(__name__)


@job()
def main(args: list[str]) -> dict[str, float]:
    ready = set_up(Parsed(args))
    check_precision(ready.trainers.plain)
    connect(trainer := ready.trainers.make(logger=ready.trainers.settings["logger"] or False))
    with explain_out_of_memory("validating", "data.batch_size or data.max_length"):
        trainer.validate(ready.model, ready.data, verbose=False)
    figures = {name: float(value) for name, value in trainer.callback_metrics.items()}
    print_figures(figures)
    log.info("Nothing is stored.")
    if (name := ready.parsed.arguments.model_name) and not ready.model.backbone.obstacle:
        suggest("generate", name, *trust_flags(ready.model.settings()))
    return figures
