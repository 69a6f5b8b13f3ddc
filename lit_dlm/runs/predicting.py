"""`predict`: answer the prompts that the output file does not answer yet."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from lit_dlm import ranks
from lit_dlm.callbacks.runtime.prediction_writer import PredictionWriter
from lit_dlm.console import print_figures
from lit_dlm.errors import SharedError
from lit_dlm.program import program
from lit_dlm.runs.experiment import prediction_fingerprint
from lit_dlm.runs.job import connect, hold_on_first_rank

if TYPE_CHECKING:
    from lit_dlm.runs.setting_up import CLI

log = logging.getLogger(__name__)


def run_predict(cli: "CLI") -> None:
    model, data, output = cli.model, cli.datamodule, Path(cli.settings.output)
    questions = data.prompts("predict")
    writer = PredictionWriter(output, prediction_fingerprint(model, cli.precision(), data.replay))
    connect(trainer := cli.decoding_trainer([writer]))
    with ExitStack() as held:
        hold_on_first_rank(held, writer.locked())
        places = data.unanswered = ranks.on_first(lambda: writer.resume(questions))
        if done := len(questions) - len(places):
            log.info(f"{output} answers {done:,} of the {len(questions):,} prompts already.")
        if places:
            trainer.predict(model, data, return_predictions=False)
            print_figures(model.decoding_figures())
    log.info(f"The answers are in {output}.")
    log.info(f"Next, for more measures: {program()} test --ckpt_path {model.backbone_name} --data.test {data.predict}")
    if writer.errors:
        raise SharedError(
            f"{len(writer.errors):,} of the {len(questions):,} prompts failed, and have an `error` in {output}. "
            f"Mend them and run this again. The first: {writer.errors[0]}"
        )
