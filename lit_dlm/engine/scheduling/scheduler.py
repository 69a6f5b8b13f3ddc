"""One step of all the requests that a model has: admit, make room, prefill, decode, hand back."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch

from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.scaling.matmuls import autocast_dtype
from lit_dlm.engine.row import Row
from lit_dlm.engine.scheduling.groups import Group, Groups
from lit_dlm.engine.scheduling.jobs import Job, Queue
from lit_dlm.engine.scheduling.pool_size import pool_for
from lit_dlm.errors import explain_out_of_memory

PREFILL_BUDGET = 2048  # tokens of all prompts in a step
INTERRUPTED = "Decoding was interrupted."


class Scheduler:
    """Any thread may hand it jobs. Those that wait for one take turns to step it, so it needs no thread of its own."""

    def __init__(self, backbone: Backbone, cache_tokens: int | None = None) -> None:
        self.pool = pool_for(backbone, cache_tokens)
        self.groups = Groups(self.pool)
        #: What each engine keeps here, so that it ends with the engine or with this, whichever is first.
        self.callers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self.steps = self._budget = 0
        #: Why it is of no more use. An interrupt may land anywhere, and leave the pages' books wrong.
        self.fault: Exception | None = None
        self._device, self._autocast = backbone.device, autocast_dtype(backbone.device)
        self._turn = threading.Condition()
        self._stepping_thread: int | None = None
        self._queues: set[Queue] = set()  # with a waiting job
        self._running: list[Job] = []  # in order of arrival
        self._aborted, self._arrivals = deque[Job](), count()

    @property
    def is_stepping_here(self) -> bool:
        return self._stepping_thread == threading.get_ident()

    def submit(self, jobs: Iterable[Job]) -> None:
        with self._turn:
            for job in jobs:
                job.arrival = next(self._arrivals)
                job.queue.waiting.append(job)
                self._queues.add(job.queue)

    def abort(self, jobs: Iterable[Job]) -> None:
        """Their pages are released now, or at the end of the step that is under way."""
        for job in jobs:
            if job.outcome is None:
                job.is_aborted, job.news = True, None
                self._aborted.append(job)
        if self._aborted:
            self._in_turn(lambda: None, unless=lambda: self._stepping_thread is not None)

    def step(self, unless: Callable[[], object]) -> None:
        """Take one step, unless the steps of other threads make that condition true first."""
        self._in_turn(self._step, unless)

    def _in_turn(self, work: Callable[[], None], unless: Callable[[], object]) -> None:
        is_my_turn = False
        try:
            with self._turn:
                while self._stepping_thread is not None and not unless():
                    self._turn.wait()
                if unless():
                    return
                is_my_turn, self._stepping_thread = True, threading.get_ident()
            if self.fault is None:
                work()
        except BaseException as error:
            if is_my_turn:
                self.fault = error if isinstance(error, Exception) else RuntimeError(INTERRUPTED)
            raise
        finally:
            if is_my_turn:
                try:
                    self._end_turn()
                finally:
                    if self.is_stepping_here:  # an interrupt has landed in that very call
                        self.fault = self.fault or RuntimeError(INTERRUPTED)
                        self._end_turn()

    def _end_turn(self) -> None:
        with self._turn:
            if self.fault is not None:
                self._fail_all(self.fault)
            while self._aborted:
                if (job := self._aborted.popleft()) in self._running:
                    self._finish(job, None)
            self._turn.notify_all()
            self._stepping_thread = None

    def _step(self) -> None:
        # The thread whose turn it is may have other settings than the one that made the request.
        if autocast_dtype(self._device) != self._autocast:
            with torch.autocast(self._device.type, self._autocast, enabled=self._autocast is not None):
                return self._step()
        if self._device.type == "cuda" and torch.cuda.current_device() != self._device.index:
            with torch.cuda.device(self._device):
                return self._step()
        self.steps += 1
        jobs, self._budget = self._make_room_and_admit(), PREFILL_BUDGET
        self._run(self._prefill, [job for job in jobs if not job.is_prefilled])
        return self._run(self._decode, [job for job in jobs if job.is_prefilled and job.outcome is None])

    def _run(self, work: Callable[[Group, list[Job]], None], jobs: list[Job]) -> None:
        """For each group in turn. An error ends that group's jobs, and no others."""
        by_group: dict[Group, list[Job]] = {}
        for job in jobs:
            by_group.setdefault(job.group, []).append(job)
        for group, own in by_group.items():
            try:
                with explain_out_of_memory("decoding", "batch_size or max_new_tokens"):
                    work(group, own)
            except Exception as error:
                if not self.pool.is_whole:
                    raise
                for job in own:
                    self._finish(job, error)
            for job in own:
                if job.outcome is None and job.row.error:
                    self._finish(job, job.row.error)
                elif job.is_prefilled and job.outcome is None:
                    self._report(job)

    def _prefill(self, group: Group, jobs: list[Job]) -> None:
        self._budget = group.prefill([job.row for job in jobs], self._budget)
        for job in jobs:
            job.is_prefilled = group.is_prefilled(job.row)

    def _decode(self, group: Group, jobs: list[Job]) -> None:
        group.step([job.row for job in jobs], max(job.queue.batch_size for job in jobs))

    def _report(self, job: Job) -> None:
        row = job.row
        try:
            if row.watcher:
                row.show(() if row.finish_reason else job.group.stepper.ahead(row))
            outcome: Any = row.finish_reason and row.result()
        except Exception as error:
            outcome = error
        self._finish(job, outcome) if outcome else job.tell()

    def _finish(self, job: Job, outcome: Any) -> None:
        self._running.remove(job)
        job.queue.running -= 1
        is_sound = job.swapped is None and not isinstance(outcome, Exception)
        job.group.release(job.row, keeps_keys=is_sound)
        job.row.state = job.swapped = None
        job.outcome = outcome
        job.tell()

    def _fail_all(self, error: Exception) -> None:
        for job in [*self._running, *(job for queue in self._queues for job in queue.waiting)]:
            job.outcome = error
            job.tell()
        for queue in self._queues:
            queue.waiting.clear()
        self._running, self._queues = [], set()

    def _make_room_and_admit(self) -> list[Job]:
        """The jobs of this step. If pages run short, the newest wait on the host, and come back before any other."""
        jobs = [job for job in self._running if job.swapped is None]
        wanted = sum(map(_pages_wanted, jobs))
        while wanted > self.pool.room and len(jobs) > 1:
            wanted -= _pages_wanted(jobs[-1])
            _swap_out(jobs.pop())
        for job in self._running[len(jobs) :]:
            if jobs and wanted + _pages_wanted(job) > self.pool.room:
                return jobs
            _swap_in(job)
            jobs.append(job)
            wanted += _pages_wanted(job)
        while self._queues and (admitted := self._admit(self.pool.room - wanted)):
            jobs.append(admitted)
            wanted += _pages_wanted(admitted)
        return jobs

    def _admit(self, room: int) -> Job | None:
        """The oldest job whose queue has a place for it, if its prompt fits."""
        with self._turn:
            for queue in list(self._queues):
                while queue.waiting and queue.waiting[0].is_aborted:
                    queue.waiting.popleft()
                if not queue.waiting:
                    self._queues.remove(queue)
            firsts = [queue.waiting[0] for queue in self._queues if queue.running < queue.batch_size]
            job = min(firsts, key=lambda job: job.arrival, default=None)
            if job is None or job.group.pages_needed(len(job.request.token_ids), job.limit) > room:
                return None
            self._running.append(job.queue.waiting.popleft())
        job.queue.running += 1
        slot = job.group.take_slot(job.queue.batch_size)
        job.row = Row(job.request, slot=slot, reused=0, limit=job.limit, sampler=job.sampler, codec=job.queue.codec)
        return job


def _pages_wanted(job: Job) -> int:
    """Beyond those that it holds."""
    row, group = job.row, job.group
    return max(0, group.pages_needed(len(row.tokens), row.limit) - len(group.cache.pages[row.slot]))


def _swap_out(job: Job) -> None:
    """Reading the row again would be slower than this copy, and would not give every stepper the same keys."""
    cache, slot = job.group.cache, job.row.slot
    job.swapped = len(cache.pages[slot]), cache.pool.save(cache.pages[slot])
    cache.release(slot)


@torch.inference_mode()
def _swap_in(job: Job) -> None:
    assert job.swapped is not None
    (pages, keys), cache, job.swapped = job.swapped, job.group.cache, None
    cache.pages[job.row.slot] = [cache.pool.take() for _ in range(pages)]
    cache.pool.restore(cache.pages[job.row.slot], keys)
