"""A request inside the scheduler, and the queue of one caller's."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import Tensor

from lit_dlm.data.chat.codec import Codec
from lit_dlm.engine.results import Generation
from lit_dlm.engine.row import Request, Row
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.scheduling.groups import Group


@dataclass(eq=False)
class Queue:
    """Requests that wait for one of `batch_size` places."""

    batch_size: int
    codec: Codec
    waiting: deque["Job"] = field(default_factory=deque)
    running: int = 0


@dataclass(eq=False)
class Job:
    """Only the thread that steps the scheduler changes it. Others may read it, `outcome` first."""

    request: Request
    sampler: Sampler
    limit: int  # the most tokens there may be, the prompt's included
    group: Group
    queue: Queue
    news: "deque[Job] | None" = None  # it is put here after each step that it takes part in
    arrival: int = 0
    row: Row = field(init=False)  # from its admission on
    is_prefilled: bool = False
    swapped: tuple[int, dict[Hashable, list[Tensor]]] | None = None  # its number of pages and their keys, on the host
    is_aborted: bool = False
    outcome: Generation | Exception | None = None

    def tell(self) -> None:
        if (news := self.news) is not None:
            news.append(self)
