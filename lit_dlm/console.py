"""Showing our own messages, and not the libraries' small talk."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import huggingface_hub.utils
import lightning  # noqa: F401  It sets its loggers' levels on import.
import transformers
from tqdm.auto import tqdm

from lit_dlm.escaping import for_terminal
from lit_dlm.program import is_first_process, program

WARNING = "warning: "
EXPECTED_WARNINGS = (
    r".*does not have many workers",  # a batch is a slice of a memory-mapped file
    r".*isinstance\(treespec, LeafSpec\)",  # between Lightning and torch
    r"(?s).*changing the class_path discards",  # we keep shared settings when a class is swapped
    r"(?s).*only one JsonargparseDeprecationWarning",  # It comes with that one.
    r".*GPU available but not used",  # the tiny configs choose the CPU
)


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_first_process():
            # Above any bar that is being drawn.
            tqdm.write(WARNING * (record.levelno >= logging.WARNING) + for_terminal(record.getMessage()), sys.stderr)


def set_up_console() -> None:
    ours = logging.getLogger("lit_dlm")
    ours.setLevel(logging.INFO)
    ours.handlers = [_Console()]
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS"):
        huggingface_hub.utils.enable_progress_bars()  # downloads are worth a bar
    for message in EXPECTED_WARNINGS:
        warnings.filterwarnings("ignore", message.replace(" ", r"\s+"))  # some are wrapped, and not always alike


def suggest(*arguments: object) -> None:
    """Show one of our commands, which has to run just as it is shown."""
    logging.getLogger("lit_dlm").info(f"Next: {program(*arguments)}")


def print_figures(figures: Mapping[str, float], errors: Mapping[str, float] | None = None) -> None:
    if logging.getLogger("lit_dlm").isEnabledFor(logging.INFO) and is_first_process():
        for name, value in figures.items():
            print(f"{name:<39} {value:.6g}" + (f" ± {errors[name]:.2g}" if errors and name in errors else ""))


@contextmanager
def quiet(up_to: int = logging.INFO) -> Iterator[None]:
    """By default only warnings are shown."""
    logging.disable(up_to)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def each_warning_once() -> Iterator[None]:
    """For a command whose many runs have the same to say."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_repeated = record.levelno >= logging.WARNING and message in seen
        seen.add(message)
        return not is_repeated

    # In a script that has not set up logging, Python's last resort shows the warnings.
    console: Any = next(iter(logging.getLogger("lit_dlm").handlers), logging.lastResort)
    console.addFilter(is_new)
    try:
        yield
    finally:
        console.removeFilter(is_new)
