"""`map` over several processes, with the results and the errors that one process would give."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from lit_dlm.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

_AHEAD = 2  # items for each worker, so that none waits and memory stays flat
_in_worker: dict[str, Callable[[Any], Any]] = {}


def map_in_order(
    function: Callable[[Item], Result], items: Iterator[Item], workers: int
) -> Generator[Result, None, None]:
    if workers == 1:
        yield from map(function, items)
        return
    pool = ProcessPoolExecutor(workers, initializer=_start, initargs=(function,))
    pending: deque[Future[Result]] = deque()
    try:
        pool.submit(int).result()  # Fork before the reader starts its threads.
        for future in _submitted(pool, items):
            pending.append(future)
            if len(pending) >= _AHEAD * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise UserError("a tokenising process died, perhaps for lack of memory; go on with fewer --workers") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _submitted(pool: ProcessPoolExecutor, items: Iterator[Any]) -> Iterator[Future[Any]]:
    try:
        for item in items:
            yield pool.submit(_call, item)
    except Exception as error:
        # It waits its turn: the caller may have enough before it gets this far.
        failed: Future[Any] = Future()
        failed.set_exception(error)
        yield failed


def _start(function: Callable[[Any], Any]) -> None:
    _in_worker["function"] = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=die_with_parent, daemon=True).start()


def die_with_parent() -> None:
    """An orphan would wait for ever, and hold on to the lock that it inherited."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(item: Any) -> Any:
    return _in_worker["function"](item)
