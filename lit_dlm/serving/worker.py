"""The thread that steps the engine, and the event loop's view of it. The thread waits for no client."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any

from lit_dlm.engine.engine import Engine, Ticket
from lit_dlm.engine.results import Progress
from lit_dlm.serving.errors import ApiError
from lit_dlm.serving.metrics import Metrics

log = logging.getLogger(__name__)


class Order:
    """One HTTP request's answers. `news` gets each report with its answer's index, and None if the client has gone."""

    def __init__(self, tickets: Sequence[Ticket], arrived: float, *, changes_method: bool) -> None:
        self.tickets, self.arrived, self.changes_method = tickets, arrived, changes_method
        self.news = asyncio.Queue[tuple[int, Progress] | None]()


class Worker:
    """All of its methods are for the event loop's thread."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine, self.metrics = engine, Metrics()
        self._capacity, self._reserved = engine.batch_size + max_queue, 0
        self._open: dict[int, tuple[Order, int]] = {}
        self._awaiting_first: set[int] = set()
        self._chores = SimpleQueue[Callable[[], object] | None]()

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._work, args=[asyncio.get_running_loop()], name="engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._chores.put(None)
            thread.join()

    @contextmanager
    def reserving(self, count: int) -> Iterator[None]:
        """Places in the queue, for work that has not been submitted yet."""
        if count > self._capacity:
            raise ApiError(400, f"n times the prompts is {count}, and this server takes {self._capacity} at once.", "n")
        if len(self._open) + self._reserved + count > self._capacity:
            self.metrics.answers.labels("refused").inc(count)
            raise ApiError(429, f"The server has its {self._capacity} answers under way. Try again.", code="queue_full")
        self._reserved += count
        try:
            yield
        finally:
            self._reserved -= count

    def submit(self, order: Order) -> None:
        for index, ticket in enumerate(order.tickets):
            self._open[number := self.engine.submit(ticket)] = order, index
            self._awaiting_first.add(number)
        self._chores.put(lambda: None)  # which wakes it

    def cancel(self, order: Order) -> None:
        """Those of its answers that have not ended. Their pages are free once the step under way is over."""
        for ticket in order.tickets:
            if self._open.pop(ticket.id, None):
                self._awaiting_first.discard(ticket.id)
                self.metrics.answers.labels("cancelled").inc()
                self.engine.abort(ticket.id)
        order.news.put_nowait(None)

    async def between_steps(self, function: Callable[[], Any]) -> Any:
        """For other work on the device."""
        done = Future[Any]()

        def chore() -> None:
            if done.set_running_or_notify_cancel():
                try:
                    done.set_result(function())
                except Exception as error:
                    done.set_exception(error)

        self._chores.put(chore)
        return await asyncio.wrap_future(done)

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            if not self.engine.is_busy or not self._chores.empty():
                if (chore := self._chores.get()) is None:
                    return
                chore()
            try:
                reports = self.engine.step()
            except Exception:  # The next step reports it to each request that it has ended.
                log.exception("A step has failed.")
                continue
            if reports:
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(self._hand_out, reports)

    def _hand_out(self, reports: list[Progress]) -> None:
        for report in (report for report in reports if report.request_id in self._open):
            order, index = self._open[report.request_id]
            if report.request_id in self._awaiting_first:
                self._awaiting_first.remove(report.request_id)
                self.metrics.first_token.observe(time.perf_counter() - order.arrived)
            if report.result or report.error:
                del self._open[report.request_id]
                self.metrics.answers.labels(report.result.finish_reason if report.result else "error").inc()
            elif not order.tickets[index].streams:
                continue
            if report.result:
                self.metrics.count(report.result.stats)
            order.news.put_nowait((index, report))
