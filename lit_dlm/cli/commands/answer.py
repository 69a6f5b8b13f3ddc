"""Make training data from traces: MODEL answers every assistant turn, each on the recorded history before it.

The same command again goes on where it stopped, and asks again for the turns that failed.
Without --url, other flags are the model's, as in `generate`.
"""

import json
import logging
import os
from argparse import ArgumentTypeError, Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml

from lit_dlm.cli.flags import Flags, split_model_flags
from lit_dlm.data.readers.options import ReadOptions
from lit_dlm.digests import digest
from lit_dlm.errors import UserError, require
from lit_dlm.runs.experiment import prediction_fingerprint
from lit_dlm.runs.setting_up import set_up_on_device
from lit_dlm.runs.traces.address import Address
from lit_dlm.runs.traces.answer_file import AnswerFile
from lit_dlm.runs.traces.answering import Answerer, Unavailable, answer_all, own_answerer, read_traces
from lit_dlm.storage.locks import sole_writer

log = logging.getLogger(__name__)

KEY_VARIABLE = "LIT_DLM_API_KEY"


def _mapping(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := yaml.safe_load(text), dict):
            return json.loads(json.dumps(value, default=str))  # YAML has dates, and keys that are no strings
    except (yaml.YAMLError, TypeError):
        pass
    raise ArgumentTypeError("must be like '{name: value}'")


OWN_FLAGS: dict[str, tuple[Any, Any, str]] = {
    "--output": (Path, Path("answers.jsonl"), "The file to write or continue."),
    "--max_new_tokens": (int, 1024, "The most tokens in an answer."),
    "--temperature": (float, 0.0, "0 takes the most likely token."),
    "--batch_size": (int, 16, "How many conversations are answered at once."),
    "--limit": (int, None, "Use only this many leading conversations."),
    "--url": (str, None, f"Ask this server, as in http://127.0.0.1:8000/v1. Its key is ${KEY_VARIABLE}."),
    "--body": (_mapping, None, "With --url, more fields of each request, such as '{top_p: 0.9}'."),
    "--fields": (_mapping, None, "As data.fields. `fit` then needs the same."),
    "--encoding": (str, None, "As data.encoding."),
}


def main(args: list[str]) -> None:
    options, model_arguments = _parse(args[1:])
    traces = list(read_traces(options.traces, ReadOptions(options.fields, options.encoding), options.limit))
    require(traces, f"{options.traces} is empty; it needs at least one conversation")
    with ExitStack() as held:
        held.enter_context(sole_writer(options.output))
        answerer, identity = _server(options, held) if options.url else _model(options, model_arguments)
        rows = [(trace.record, len(trace.turns)) for trace in traces]
        file = AnswerFile(
            options.output, digest(["answer", identity, options.fields]), rows, is_whole=not options.limit
        )
        if done := sum("error" not in turn for line in file.lines.values() for turn in line["turns"]):
            log.info(f"{done:,} turns are answered already.")
        try:
            answer_all(traces, answerer, file, options.batch_size)
        except Unavailable as error:
            raise UserError(f"Stopped. The answers so far are kept, and the same command goes on: {error}") from None
        file.finish()
    _report(file)


def _model(options: Namespace, arguments: list[str]) -> tuple[Answerer, object]:
    sampler = [f"--model.sampler.{name}={getattr(options, name)}" for name in ("max_new_tokens", "temperature")]
    ready = set_up_on_device([f"--ckpt_path={options.model}", *arguments, *sampler])
    identity = prediction_fingerprint(ready.model, ready.trainers.precision, replay=True)
    return own_answerer(ready.model, options.batch_size), identity


def _server(options: Namespace, held: ExitStack) -> tuple[Answerer, object]:
    """Known by what it is asked, so that it may come back on another port."""
    settings = {"model": options.model, "max_tokens": options.max_new_tokens, "temperature": options.temperature}
    for name in (options.body or {}).keys() & {*settings, "messages", "stream", "n"}:
        raise UserError(f"--body cannot set `{name}`: this command does.")
    settings |= options.body or {}
    address = Address(options.url, os.environ.get(KEY_VARIABLE, "").strip(), settings, options.batch_size)
    held.enter_context(address.pool)
    return address, settings


def _report(file: AnswerFile) -> None:
    lines = sorted(file.lines.items())
    turns = [(index, number, turn) for index, line in lines for number, turn in enumerate(line["turns"], 1)]
    errors = [f"conversation {i + 1}, turn {number}: {turn['error']}" for i, number, turn in turns if "error" in turn]
    log.info(f"{file.path} answers {len(turns) - len(errors):,} turns of {len(lines):,} conversations.")
    if cut := sum(turn.get("finish_reason") == "length" for *_, turn in turns):
        log.info(f"{cut:,} of the answers were cut off at --max_new_tokens or the end of the context.")
    if left_out := sum(line["turns_left_out"] for _, line in lines):
        log.warning(f"{left_out:,} more turns lie beyond the model's context, or need an answer that is missing.")
    if errors:
        raise UserError(
            f"{len(errors):,} turns failed, and have an `error` in {file.path}. `fit` leaves them out, and the same "
            f"command asks for them again. The first is {errors[0]}"
        )


def _parse(args: list[str]) -> tuple[Namespace, list[str]]:
    parser = Flags("answer", __doc__)
    parser.add_argument("model", metavar="MODEL", help="A run, model folder or Hub name. With --url, its name there.")
    parser.add_argument("traces", metavar="TRACES", help="A source of conversations, as for --data.predict.")
    for flag, (kind, default, text) in OWN_FLAGS.items():
        parser.add_argument(flag, type=kind, default=default, help=text + f" Default: {default}." * bool(default))
    own, positional, others = split_model_flags(args, tuple(OWN_FLAGS), switches=())
    options = parser.read([*own, "--", *positional] if positional else own)
    for name in ("max_new_tokens", "batch_size", "limit"):
        require((value := getattr(options, name)) is None or value >= 1, f"--{name} must be at least 1, not {value}.")
    require(0 <= options.temperature < float("inf"), f"--temperature must be 0 or more, not {options.temperature}.")
    require(not options.output.is_dir(), f"--output must name a file, and {options.output} is a folder.")
    require(options.url or options.body is None, "--body is for a server: give --url too.")
    for argument in (other.replace("model.sampler.", "", 1) for other in others):
        flag = argument.partition("=")[0]
        require(flag not in OWN_FLAGS, f"Give this setting as {flag}.")
        if options.url:
            parser.refuse(argument, f"With --url, settings go in --body, and the key in ${KEY_VARIABLE}.")
    return options, others
