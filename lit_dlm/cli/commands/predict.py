"""`predict`: answer the prompts that the output file does not answer yet."""

import logging
from contextlib import ExitStack
from pathlib import Path

from lit_dlm import ranks
from lit_dlm.callbacks.runtime.prediction_writer import PredictionWriter
from lit_dlm.config.arguments import READING, as_text, extract
from lit_dlm.config.files import read_config
from lit_dlm.config.parsed import Parsed
from lit_dlm.console import print_figures, suggest
from lit_dlm.errors import SharedError
from lit_dlm.runs.experiment import prediction_fingerprint
from lit_dlm.runs.job import connect, hold_on_first_rank, job
from lit_dlm.runs.setting_up import set_up

log = logging.getLogger(__name__)


@job()
def main(args: list[str]) -> None:
    ready = set_up(Parsed(args))
    model, data, output = ready.model, ready.data, Path(ready.parsed.settings.output)
    data.prompts("predict")  # A fault in them should not wait for the other ranks.
    writer = PredictionWriter(output, prediction_fingerprint(model, ready.trainers.precision, data.replay))
    connect(trainer := ready.decoding_trainer([writer]))
    with ExitStack() as held:
        hold_on_first_rank(held, writer.locked())
        if model.codec.prints_date:
            writer.date = ranks.on_first(lambda: writer.begun_on() or data.prompt_date)
            data.date_prompts(writer.date)
        questions = data.prompts("predict")
        places = data.unanswered = ranks.on_first(lambda: writer.resume(questions))
        if done := len(questions) - len(places):
            log.info(f"{output} answers {done:,} of the {len(questions):,} prompts already.")
        if places:
            trainer.predict(model, data, return_predictions=False)
            print_figures(model.decoding_figures())
    log.info(f"The answers are in {output}.")
    if writer.errors:
        raise SharedError(
            f"{len(writer.errors):,} of the {len(questions):,} prompts failed, and have an `error` in {output}. "
            f"Mend them and run this again. The first: {writer.errors[0]}"
        )
    suggest("test", *_as_test(args[1:], ready.parsed))


def _as_test(args: list[str], parsed: Parsed) -> list[str]:
    """The arguments with which `test` answers the same prompts in the same way, into a file of its own."""
    data = parsed.settings.data
    _, kept = extract(args, "--output", *(f"--data.{key}" for key in ("predict", "test", *READING)))
    reading = [f"--data.{key}={as_text(data[key])}" for key in READING if data[key]]
    names_output = any("output" in read_config(path) for path in parsed.arguments.configs)
    return [*kept, "--data.test", data.predict, *reading, *["--output=null"] * names_output]
