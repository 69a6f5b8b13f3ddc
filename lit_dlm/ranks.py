"""What the processes of a job tell each other on the host. With one process, all of it is trivial."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lit_dlm.errors import SharedError, UserError

# One rank may decode or write for long while the others wait. A rank that dies is noticed at once all the same.
PATIENCE = timedelta(hours=12)

Value = TypeVar("Value")


def rank() -> int:
    return dist.get_rank() if _connected() else 0


def count() -> int:
    return dist.get_world_size() if _connected() else 1


def gather(value: Value) -> list[Value]:
    """Every rank's value, on every rank."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value, group=_host_group(dist.group.WORLD))
    return values


def largest(*numbers: int) -> list[int]:
    """Each number's maximum over the ranks, cheaply enough for every step."""
    tensor = torch.tensor(numbers)
    if count() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_host_group(dist.group.WORLD))
    return tensor.tolist()


@contextmanager
def together() -> Iterator[None]:
    """All ranks leave this block at once. If one meets an expected error in it, all raise that."""
    failure = None
    try:
        yield
    except (UserError, OSError) as error:
        if count() == 1:
            raise
        failure = error
    if messages := [message for message in gather(failure and str(failure)) if message is not None]:
        raise SharedError(messages[0]) from failure


def on_first(function: Callable[[], Value]) -> Value:
    """Rank 0 calls the function, and all get its result or its error."""
    with together():
        result: Any = function() if rank() == 0 else None
    return gather(result)[0]


def interleave(own: Iterator[Value], at_a_time: int) -> Iterator[Value]:
    """Items 0, 1, 2, … on every rank, where rank r makes the items r, r + count(), … as `own`.

    The ranks meet only after `at_a_time` items each, and work at their own pace between.
    """
    if count() == 1:
        yield from own
        return
    while True:
        with together():
            made = list(islice(own, at_a_time))
        parts = gather(made)
        yield from (part[place] for place in range(at_a_time) for part in parts if place < len(part))
        if len(parts[-1]) < at_a_time:
            return


def _connected() -> bool:
    return dist.is_available() and dist.is_initialized()


@cache
def _host_group(world: Any) -> Any:
    """Gloo, so that no message waits for a GPU's queue."""
    return dist.new_group(backend="gloo", timeout=PATIENCE)
