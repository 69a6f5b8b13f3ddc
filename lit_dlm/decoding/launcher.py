"""Running the tensor work of a step: as it is, compiled, or from a CUDA graph."""

import logging
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from lit_dlm.backbone.cache import KVCache, Pass, power_of_two, round_up
from lit_dlm.backbone.compiling import call_compiled
from lit_dlm.backbone.transfer import map_tensors, upload
from lit_dlm.decoding import graphs
from lit_dlm.decoding.sampler import Sampler

log = logging.getLogger(__name__)

LEAST_CAPACITY = 512

Result = TypeVar("Result")


class Launcher:
    """Calls a stepper's method on what the host has planned.

    The method may not read a tensor's value, nor anything that changes between steps except its arguments and the
    cache. An argument is a `Pass`, a scalar tensor, a hashable constant, or a tensor with the rows on its first
    axis, as every result is. For graphs and compiled code, the rows are padded and cut back.
    """

    def __init__(self, device: torch.device, sampler: Sampler) -> None:
        self.device, self._compile = device, sampler.compile
        self.records = sampler.cuda_graphs and graphs.can_record(device)
        #: Whether shapes are padded to a few fixed ones.
        self.static = self._compile or self.records
        self._cache, self._capacity = KVCache(0, 0), 0
        self._graphs: dict[Hashable, graphs.Graph] = {}

    @property
    def may_read_values(self) -> bool:
        """Whether a method may look at its tensors after all, to leave out work."""
        return self.device.type == "cpu" and not self.static

    def bind(self, cache: KVCache, capacity: int) -> None:
        """Give the cache room for `capacity` keys a row.

        A graph holds the cache's addresses, and ends when that grows. So for graphs it grows seldom.
        """
        if self.static:
            capacity += 1  # the last place takes what padding writes
        cache.reserve(round_up(max(capacity, LEAST_CAPACITY)) if self.records else capacity)
        if cache is not self._cache or cache.capacity != self._capacity:
            self._cache, self._capacity, self._graphs = cache, cache.capacity, {}

    def __call__(self, method: Callable[..., Result], *args: Any) -> Result:
        # A first pass allocates the cache, which neither a graph nor compiled code may do.
        if not (self.static and self._cache.layers):
            return method(*(args if self.device.type == "cpu" else self._upload(args)))
        rows = next(len(arg) for arg in args if isinstance(arg, Tensor) and arg.ndim)
        padded = self._upload(tuple(self._pad(arg) for arg in args))
        results = self._replay(method, padded) if self.records else self._runnable(method)(*padded)
        return map_tensors(lambda result: result[:rows], results)

    def _replay(self, method: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        key = tuple(map(_signature, (method, *args)))
        if key not in self._graphs:
            try:
                self._graphs[key] = graphs.Graph(self._runnable(method), args, self.device, self._graphs.values())
            except graphs.RecordingError as error:
                log.warning(f"Decoding goes on without CUDA graphs, more slowly: {error}")
                self.records = False
                return self._runnable(method)(*args)
        return self._graphs[key](args)

    def _runnable(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return partial(call_compiled, method) if self._compile else method

    def _pad(self, arg: Any) -> Any:
        """Another graph is cheap to record and dear to compile, so compiled code gets the fewer, larger shapes."""
        if isinstance(arg, Pass):
            return arg.padded(to_grid=self._compile)
        if isinstance(arg, Tensor) and arg.ndim:
            rows = self._cache.slots if self._compile else min(self._cache.slots, power_of_two(len(arg)))
            return torch.cat([arg, arg[-1:].expand(rows - len(arg), *arg.shape[1:])])
        return arg.clone() if isinstance(arg, Tensor) else arg

    def _upload(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return map_tensors(partial(upload, device=self.device), args)


def _signature(arg: Any) -> Hashable:
    if isinstance(arg, Pass):
        return len(arg.token_ids), arg.layout.width
    # A bound method would tie its stepper into a cycle, and keep the cache until the next garbage collection.
    return (arg.shape, arg.dtype) if isinstance(arg, Tensor) else getattr(arg, "__func__", arg)
