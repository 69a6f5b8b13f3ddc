"""Signals that ask a run to stop, and processes that must end with their parent and not before."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]
POLL_SECONDS = 0.2

_listeners: set[int] = set()  # process ids


@contextmanager
def listening(note: Callable[[int], None]) -> Iterator[None]:
    """In this block a stop signal is only noted. A second Ctrl-C does not wait."""

    def handle(number: int, _: Any) -> None:
        note(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    _listeners.add(os.getpid())
    try:
        yield
    finally:
        _listeners.clear()
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def end_with(parent: int) -> None:
    """Or this process would keep its GPU while it waits for one that was killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _shield_worker() -> None:
    """A loader's worker must outlast a signal to the whole job, since its rank has a step to finish.

    It must not outlast the rank, whose lock and connections it has inherited.
    """
    if not _listeners:
        return
    parent = _listeners.pop()

    def serve() -> None:
        while os.getppid() == parent:
            received = signal.sigtimedwait(STOP_SIGNALS, POLL_SECONDS)
            if received and received.si_pid == parent:
                break
        os._exit(0)

    # Blocked and not ignored, because torch sets a handler of its own later.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=serve, daemon=True).start()


if hasattr(signal, "sigtimedwait"):
    os.register_at_fork(after_in_child=_shield_worker)
