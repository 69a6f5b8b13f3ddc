"""`fit`: train a model, or resume its run."""

import logging

from lit_dlm.config.arguments import trust_flags
from lit_dlm.config.parsed import Parsed
from lit_dlm.console import suggest
from lit_dlm.runs.folder import RunFolder
from lit_dlm.runs.job import job
from lit_dlm.runs.setting_up import set_up

log = logging.getLogger(__name__)


@job()
def main(args: list[str]) -> RunFolder | None:
    parsed = Parsed(args)
    training = set_up(parsed).training()
    if parsed.settings.trainer.fast_dev_run:
        training.try_out()
        return None
    run = training.claim()
    if parsed.arguments.model_name is not None and not (run.checkpoint.exists() or run.model.exists()):
        log.info(f"This is a new run, from the weights of {parsed.arguments.model_name}.")
    training.finish(run)
    command = ["test", "--ckpt_path"] if parsed.settings.data.test else ["generate"]
    trust = trust_flags(training.model.settings())
    if training.model.backbone.obstacle:  # only another engine can decode with it
        suggest("export", run.path, "exported", *trust)
    else:
        suggest(*command, run.path, *trust)
    return run
