"""Signals that ask a run to stop, and processes that must end with their parent."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]
POLL_SECONDS = 0.2


@contextmanager
def listening(note: Callable[[int], None]) -> Iterator[None]:
    """In this block a stop signal is only noted. A second Ctrl-C does not wait."""

    def handle(number: int, _: Any) -> None:
        note(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def end_with(parent: int) -> None:
    """Or this process would keep its GPU while it waits for one that was killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
