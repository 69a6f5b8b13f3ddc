"""Showing an answer as it is decoded."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text

from lit_dlm.engine.streaming import Update
from lit_dlm.escaping import for_terminal

MASK = "░"

Show = Callable[[Update], None]


def display(pause: float) -> AbstractContextManager[Show]:
    return _on_terminal(pause) if sys.stdout.isatty() else _into_pipe()


@contextmanager
def _into_pipe() -> Iterator[Show]:
    yield lambda update: print(update.text, end="", flush=True)
    print(flush=True)


@contextmanager
def _on_terminal(pause: float) -> Iterator[Show]:
    console, view = Console(), _View()

    def show(update: Update) -> None:
        view.add(update)
        time.sleep(pause)

    try:
        with Live(view, console=console, transient=True, refresh_per_second=30):
            yield show
    finally:
        # Once more, with the terminal's own wrapping, so that it can be copied.
        console.print(view.final, soft_wrap=True)


class _View:
    """The last screenful of the answer, and the open block."""

    def __init__(self) -> None:
        self.final, self._ahead = Text(), ""

    def add(self, update: Update) -> None:
        self.final.append(for_terminal(update.text), "green" if update.drafted else None)
        self._ahead = "".join(MASK if token is None else for_terminal(token) for token in update.ahead)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = Text.assemble(self.final, (self._ahead, "cyan")).wrap(console, options.max_width)
        yield from lines[-max(1, console.height - 2) :]
