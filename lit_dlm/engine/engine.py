"""A caller's way into a model's scheduler: add, step and abort, or run a list of requests to their end."""

import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, Protocol, Self

from lit_dlm.backbone.kv.cache import KVCache
from lit_dlm.backbone.kv.pages import PAGE
from lit_dlm.data.chat.codec import Codec, Prompt
from lit_dlm.data.chat.replies import message_of
from lit_dlm.engine.asking.asked import Asked
from lit_dlm.engine.asking.reading import Reading
from lit_dlm.engine.options import Options, split_settings
from lit_dlm.engine.results import Generation, Progress, Reply
from lit_dlm.engine.row import Request, make_requests
from lit_dlm.engine.sampler import Sampler, seed_of
from lit_dlm.engine.scheduling.groups import Group, Groups
from lit_dlm.engine.scheduling.jobs import Job, Queue
from lit_dlm.engine.scheduling.scheduler import Scheduler
from lit_dlm.engine.stepping.stepper import Stepper
from lit_dlm.engine.streaming import Stream, Update
from lit_dlm.errors import require


class Model(Protocol):
    @property
    def codec(self) -> Codec: ...

    def stepper(self, sampler: Any) -> Stepper: ...


class Route(NamedTuple):
    """Where requests with some settings go."""

    scheduler: Scheduler
    queue: Queue
    group: Group
    sampler: Sampler  # as the stepper has it


@dataclass
class _Kept:
    """What an engine keeps in a scheduler."""

    queue: Queue
    groups: Groups
    own: tuple[Group, Sampler] | None = None  # for the engine's own settings


@dataclass
class Ticket:
    """A request that has been checked and encoded."""

    job: Job
    scheduler: Scheduler
    reading: Reading
    streams: bool
    id: int = -1
    reported: int = 0  # new tokens

    def reply(self, answer: Generation) -> Reply:
        steering = self.job.request.steering
        logprobs = steering.logprobs[: len(answer.token_ids)] if steering and steering.logprobs is not None else None
        return Reply(**vars(answer), message=message_of(self.reading.parts), logprobs=logprobs)


class Load(NamedTuple):
    running: int
    waiting: int
    pages_held: int
    pages: int


class Engine:
    """Decodes up to `batch_size` requests at once, and may be used from several threads.

    A model's engines share its pages, prefix cache and CUDA graphs, and their requests run in the same passes. One that
    is `isolated` shares only the pages, so its figures do not depend on what ran before.
    """

    def __init__(
        self,
        model: Model,
        scheduler: Callable[[Sampler], Scheduler],
        sampler: Sampler,
        batch_size: int,
        *,
        isolated: bool = False,
    ) -> None:
        require(batch_size >= 1, f"batch_size must be at least 1, not {batch_size}.")
        self.sampler, self.batch_size, self.codec = sampler, batch_size, model.codec
        self._options: dict[str, Any] = {}
        self._model, self._scheduler, self._isolated = model, scheduler, isolated
        self._lock, self._ids, self._news = threading.RLock(), count(), deque[Job]()
        self._open: OrderedDict[Job, Ticket] = OrderedDict()
        self._jobs: dict[int, Job] = {}
        weakref.finalize(self, _abort_all, self._open).atexit = False
        self._route(sampler)  # so that settings which do not fit the model are refused now

    @property
    def stepper(self) -> Stepper:
        """Of the engine's own settings."""
        return self._route(self.sampler).group.stepper

    @property
    def cache(self) -> KVCache:
        """Of the engine's own settings."""
        return self._route(self.sampler).group.cache

    @property
    def is_busy(self) -> bool:
        """Whether `step` has yet to report the end of a request."""
        return bool(self._open)

    @property
    def load(self) -> Load:
        """Of the scheduler that has its oldest request."""
        with self._lock:
            oldest = next(iter(self._open.values()), None)
        scheduler = oldest.scheduler if oldest else self._route(self.sampler).scheduler
        running = kept.queue.running if (kept := scheduler.callers.get(self)) else 0
        return Load(running, max(0, len(self._open) - running), scheduler.pool.held, scheduler.pool.size)

    def asking(self, options: Mapping[str, Any]) -> Self:
        """Set the `Options` of requests that do not give their own."""
        self._options = dict(options)
        return self

    def add(self, prompt: Prompt, *, stream: bool = False, **settings: Any) -> int:
        """Queue a prompt, as `generate` takes one, with settings for it alone. Returns its id.

        With `stream`, each report has the new `parts` of its message.
        """
        [ticket] = self.prepare([prompt], settings, streams=stream)
        return self.submit(ticket)

    def prepare(
        self,
        prompts: Iterable[Prompt],
        settings: Mapping[str, Any],
        *,
        streams: bool = False,
        name: str = "The prompt",
        within_cache: bool = False,
    ) -> list[Ticket]:
        """The slow half of `add`, which holds up no step. Repeats of a prompt get samples of their own.

        With `within_cache`, an answer that could outgrow the cache ends there, and is not refused.
        """
        prompts = list(prompts)
        sampler, options = split_settings(self.sampler, self._options | dict(settings))
        route, distinct = self._route(sampler), {id(prompt): prompt for prompt in prompts}
        made = {key: Asked(self.codec, route.group.stepper, one, Options(**options)) for key, one in distinct.items()}
        asked, tickets = [made[id(prompt)] for prompt in prompts], list[Ticket]()
        for one, plain in zip(asked, make_requests([one.token_ids for one in asked], seed_of(sampler)), strict=True):
            job = _job(route, one.request(plain.seed), name.format(len(tickets)), within_cache)
            tickets.append(Ticket(job, route.scheduler, one.reading(route.sampler), streams))
        return tickets

    def submit(self, ticket: Ticket) -> int:
        job = ticket.job
        job.news = self._news
        with self._lock:
            ticket.id = next(self._ids)
            self._open[job], self._jobs[ticket.id] = ticket, job
            ticket.scheduler.submit([job])
        return ticket.id

    def step(self) -> list[Progress]:
        """Take the running requests one step further. Returns those that have new tokens or have ended."""
        with self._lock:
            oldest = next(iter(self._open.values()), None)
        if oldest is not None:
            oldest.scheduler.step(unless=lambda: self._news or oldest.job not in self._open)
        with self._lock:
            jobs = sorted({self._news.popleft() for _ in range(len(self._news))}, key=lambda job: job.arrival)
            found = [self._progress(self._open[job]) for job in jobs if job in self._open]
        return [progress for progress in found if progress.token_ids or progress.result or progress.error]

    def abort(self, request_id: int) -> None:
        """Drop a request and free its pages. Nothing more is reported of it. One that has ended is left alone."""
        with self._lock:
            job = self._jobs.pop(request_id, None)
            scheduler = job and self._open.pop(job).scheduler
        if job and scheduler:
            scheduler.abort([job])

    def run(
        self, requests: Sequence[Request], stream: Callable[[Update], object] | None = None
    ) -> Iterator[Generation]:
        """Answers in the order of the requests, each as soon as it and all before it have finished.

        `stream` gets the pieces of each in turn. It is called in this thread and holds up no other.
        """
        route = self._route(self.sampler)
        jobs = [_job(route, request, f"Prompt {index}") for index, request in enumerate(requests)]
        yield from self._run(route.scheduler, deque(jobs), stream)

    def answer(
        self, prompts: Sequence[Prompt], settings: Mapping[str, Any], stream: Callable[[Update], object] | None = None
    ) -> list[Reply]:
        """`run` for prompts, with settings as `add` takes them."""
        tickets, replies = self.prepare(prompts, settings, name="Prompt {}"), []
        answers = list(self._run(tickets[0].scheduler, deque(one.job for one in tickets), stream)) if tickets else []
        for ticket, answer in zip(tickets, answers, strict=True):
            ticket.reading.finish(answer.token_ids)
            replies.append(ticket.reply(answer))
        return replies

    def _run(
        self, scheduler: Scheduler, jobs: deque[Job], stream: Callable[[Update], object] | None
    ) -> Iterator[Generation]:
        updates = {job: deque[Update]() for job in jobs if stream}
        for job, pieces in updates.items():
            job.request = job.request._replace(watcher=Stream(self.codec, job.sampler.stop_strings, pieces.append))
        try:
            scheduler.submit(jobs)
            while jobs:
                yield _wait_for(jobs[0], scheduler, updates.get(jobs[0], deque()), stream)
                jobs.popleft()
        finally:
            scheduler.abort(jobs)

    def _route(self, sampler: Sampler) -> Route:
        scheduler = self._scheduler(sampler)
        with self._lock:
            kept = scheduler.callers.get(self)
            if kept is None:
                groups = Groups(scheduler.pool) if self._isolated else scheduler.groups
                kept = scheduler.callers[self] = _Kept(Queue(self.batch_size, self.codec), groups)
            if sampler is self.sampler and kept.own:
                return Route(scheduler, kept.queue, *kept.own)
            if kept.own:  # Requests with rarer settings should not cost the usual ones their cache and graphs.
                kept.groups.touch(kept.own[0])
            stepper = self._model.stepper(sampler)
            found = kept.groups.of(stepper), stepper.sampler
            found[0].cache.slots = found[0].cache.slots or self.batch_size
            kept.own = found if sampler is self.sampler else kept.own
            return Route(scheduler, kept.queue, *found)

    def _progress(self, ticket: Ticket) -> Progress:
        job, outcome, start = ticket.job, ticket.job.outcome, ticket.reported
        tokens = job.row.tokens[job.row.prompt_length + start :] if job.is_prefilled else []
        ticket.reported += len(tokens)
        if outcome is not None:
            del self._open[job], self._jobs[ticket.id]
        if isinstance(outcome, Exception):
            return Progress(ticket.id, tokens, error=outcome)
        steering = job.request.steering
        logprobs = steering.logprobs[start : ticket.reported] if steering and steering.logprobs else ()
        try:
            if outcome is None:
                parts = ticket.reading.add(tokens, is_last=False) if ticket.streams else []
                return Progress(ticket.id, tokens, parts=parts, logprobs=logprobs)
            parts = ticket.reading.finish(outcome.token_ids)
        except Exception as error:  # It ends this request, and no other.
            self.abort(ticket.id)
            return Progress(ticket.id, tokens, error=error)
        return Progress(ticket.id, tokens, ticket.reply(outcome), parts=parts * ticket.streams, logprobs=logprobs)


def _job(route: Route, request: Request, name: str, within_cache: bool = False) -> Job:
    """A request that cannot be answered is refused here, before it meets any other."""
    group, length = route.group, len(request.token_ids)
    backbone = group.stepper.backbone
    require(
        length < backbone.context_length,
        f"{name} has {length} tokens, which leaves no room for an answer in the model's context of "
        f"{backbone.context_length}.",
    )
    backbone.check_token_ids(request.token_ids, name)
    limit = min(length + route.sampler.max_new_tokens, backbone.context_length)
    most = PAGE * route.scheduler.pool.most
    if within_cache:
        limit = max(length + 1, min(limit, most - PAGE - group.stepper.scratch))
    needed = PAGE * group.pages_needed(limit, limit)
    require(
        needed <= most,
        f"{name} and its answer may need a cache of {needed} tokens, and there is room for {most}: lower "
        "max_new_tokens, or give the cache more memory.",
    )
    group.longest = max(group.longest, limit)
    return Job(request, route.sampler, limit, group, route.queue)


def _abort_all(requests: Mapping[Job, Ticket]) -> None:
    for job, entry in list(requests.items()):
        job.news = None  # or the two would keep each other, and the pages, until the next garbage collection
        entry.scheduler.abort([job])


def _wait_for(
    job: Job, scheduler: Scheduler, updates: deque[Update], stream: Callable[[Update], object] | None
) -> Generation:
    while job.outcome is None or updates:
        scheduler.step(unless=lambda: job.outcome is not None or updates)
        steps, started = scheduler.steps, time.perf_counter()
        if stream and updates:
            while updates:
                stream(updates.popleft())
            if steps == scheduler.steps:  # the row has stood still for it
                job.row.leave_out(time.perf_counter() - started)
    if isinstance(job.outcome, Exception):
        raise job.outcome
    return job.outcome
