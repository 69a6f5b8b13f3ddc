"""Stream an answer or, with no prompt, chat.

On a terminal, the open block is cyan, ░ is a mask, and accepted drafts are green. A pipe gets the plain text, and the
speed figures go to standard error. Any other flag sets the sampler, such as --max_new_tokens 64 or --threshold 0.5.
--model.…, --trainer.accelerator, --trainer.precision, --seed_everything and --trust_classes are as for `test`.
"""

import logging
import sys
from argparse import Namespace
from contextlib import suppress
from typing import Any

from lit_dlm.cli.display import display
from lit_dlm.cli.flags import Flags, split_model_flags
from lit_dlm.console import suggest
from lit_dlm.data.chat.codec import Prompt
from lit_dlm.data.rows import MAX_CHARACTERS
from lit_dlm.engine.results import Generation
from lit_dlm.engine.session import Session
from lit_dlm.errors import UserError, require
from lit_dlm.methods.base import Method
from lit_dlm.runs.setting_up import set_up_on_device

log = logging.getLogger(__name__)

OWN_FLAGS = ("--system", "--pause")


def main(args: list[str]) -> None:
    options, model_arguments = _parse(args[1:])
    model = set_up_on_device([f"--ckpt_path={options.model}", *model_arguments]).model
    conversation = Conversation(model, system=options.system, raw=options.raw)
    if options.prompt is None:
        _chat(conversation, options.pause)
    else:
        text = options.prompt
        if text == "-":
            text = _within_limit(sys.stdin.read(MAX_CHARACTERS + 1)).removesuffix("" if options.raw else "\n")
        _answer(conversation, text, options.pause)
        if sys.stdout.isatty():
            log.info("With no prompt, this is a chat.")
            suggest("generate", options.model, *model_arguments)


class Conversation:
    """Messages for the chat template. Without one, or if `raw`, a text that each turn and answer continues."""

    def __init__(self, model: Method, *, system: str | None, raw: bool) -> None:
        self.session: Session = model.session(seed=model.decoding_seed)
        self._codec, self._raw = model.codec, raw or not model.tokenizer.chat_template
        require(not (self._raw and system), "--system needs a chat template: without one, put it in the prompt.")
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.clear()

    def clear(self) -> None:
        self._past: list[Any] = self._opening

    def prompt_for(self, text: str) -> Prompt:
        require(text.strip(), "The prompt is empty.")
        if self._raw:
            self._codec.check_characters(len(text))
            return [*self._past, *self._codec.encode_text(text, special_tokens=not self._past)]
        return [*self._past, {"role": "user", "content": text}]

    def remember(self, prompt: Prompt, answer: Generation) -> None:
        self._past = [*prompt, *(answer.token_ids if self._raw else [{"role": "assistant", "content": answer.text}])]


def _answer(conversation: Conversation, text: str, pause: float) -> None:
    prompt = conversation.prompt_for(text)
    with display(pause) as show:
        answer = conversation.session.generate(prompt, stream=show)
    conversation.remember(prompt, answer)
    log.info(_figures(answer))


def _chat(conversation: Conversation, pause: float) -> None:
    """From a pipe each line is a turn, and an error ends the command."""
    if not sys.stdin.isatty():
        for line in filter(str.strip, iter(lambda: sys.stdin.readline(MAX_CHARACTERS + 1), "")):
            _answer(conversation, _within_limit(line).rstrip("\r\n"), pause)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` editing and a history
    log.info("/new starts again, Ctrl-C drops an answer, and Ctrl-D leaves.")
    while (line := _ask()) is not None:
        try:
            if line.strip() == "/new":
                conversation.clear()
            elif line.strip():
                _answer(conversation, line, pause)
        except KeyboardInterrupt:
            log.info("Stopped. That turn is forgotten.")
        except UserError as error:
            log.warning(f"{error} That turn is forgotten, and /new starts again.")


def _within_limit(text: str) -> str:
    require(len(text) <= MAX_CHARACTERS, f"Standard input has more than {MAX_CHARACTERS:,} characters.")
    return text


def _ask() -> str | None:
    try:
        # A pipe gets the answers alone.
        if sys.stdout.isatty():
            return input("> ")
        print("> ", end="", file=sys.stderr, flush=True)
        return input()
    except EOFError:
        print(file=sys.stderr)
        return None


def _figures(answer: Generation) -> str:
    stats = answer.stats
    parts = [
        f"{stats.new_tokens} token(s) in {stats.forwards} forward(s)",
        f"TPF {stats.tpf:.2f}",
        f"{stats.new_tokens / (stats.time_to_first_token + stats.decode_time):,.1f} tokens/s",
        f"first token after {1000 * stats.time_to_first_token:,.0f} ms",
    ]
    if rounds := sum(record.rounds for record in stats.speculation.values()):
        parts.append(f"τ {sum(record.tokens for record in stats.speculation.values()) / rounds:.2f}")
    if stats.reused_tokens:
        parts.append(f"{stats.reused_tokens} of {stats.prompt_tokens} prompt tokens cached")
    if answer.finish_reason == "length":
        parts.append("cut at the length limit")
    return f"[{', '.join(parts)}]"


def _parse(args: list[str]) -> tuple[Namespace, list[str]]:
    parser = Flags("generate", __doc__, usage="%(prog)s MODEL [PROMPT] [--key value ...]")
    add = parser.add_argument
    add("model", metavar="MODEL", help="A run folder, model folder, checkpoint or Hub name.")
    add("prompt", metavar="PROMPT", nargs="?", help="A user message, or - to read one from standard input.")
    add("--system", metavar="TEXT", help="A system message.")
    add("--raw", action="store_true", help="Continue the text as it is, with no chat template.")
    add("--pause", type=float, default=0.0, metavar="SECONDS", help="After each update on a terminal, to follow it.")
    own, positional, others = split_model_flags(args, OWN_FLAGS, switches=("--raw",))
    require(len(positional) <= 2, "There is more than one prompt: put it in quotes.")
    options = parser.read([*own, "--", *positional])
    require(options.pause >= 0, f"--pause must be 0 or more, not {options.pause}.")
    return options, others
