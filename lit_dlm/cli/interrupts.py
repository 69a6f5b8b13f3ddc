"""Seeing to it that Ctrl-C stops a command wherever it lands."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

RESEND_SECONDS = 0.05  # for the main thread to leave the place that dropped it


@contextmanager
def insisting_on_ctrl_c() -> Iterator[None]:
    """Python drops an exception in a finaliser, a weak reference's callback or a fork hook. A Ctrl-C is sent again."""
    report, resending = sys.unraisablehook, list[threading.Timer]()

    def on_dropped(dropped: "sys.UnraisableHookArgs") -> None:
        if isinstance(dropped.exc_value, KeyboardInterrupt):
            resending.append(threading.Timer(RESEND_SECONDS, os.kill, (os.getpid(), signal.SIGINT)))
            resending[-1].start()
        else:
            report(dropped)

    sys.unraisablehook = on_dropped
    try:
        yield
    finally:
        sys.unraisablehook = report
        for timer in resending:
            timer.join()  # or a command that was nearly done would pass for a success


@contextmanager
def leaving_on_ctrl_c(report: Callable[[], None]) -> Iterator[None]:
    """For imports, which have nothing to clean up. Some catch the exception, and go on with half a library."""

    def leave(number: int, _: object) -> None:
        report()
        os._exit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    if would_raise := is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, leave)
    try:
        yield
    finally:
        if would_raise:
            signal.signal(signal.SIGINT, signal.default_int_handler)
