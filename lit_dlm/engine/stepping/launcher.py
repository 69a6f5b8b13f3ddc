"""Running the tensor work of a step: as it is, compiled, or from a CUDA graph."""

import logging
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from lit_dlm.backbone.compiling import call_compiled, may_vary
from lit_dlm.backbone.decoders import Decoder
from lit_dlm.backbone.kv.cache import Pass, round_up
from lit_dlm.backbone.kv.paged import LEAST_PAGES, PagedCache, PagedLayout
from lit_dlm.backbone.kv.pages import PagePool
from lit_dlm.backbone.transfer import map_tensors, pad_rows, upload
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.stepping import graphs
from lit_dlm.engine.stepping.steered import SteeredChooser
from lit_dlm_kernels.sizes import power_of_two

log = logging.getLogger(__name__)

# Padding a table of pages is free for a decoder that reads them in place.
LEAST_PAGES_IN_PLACE = 256

Result = TypeVar("Result")


class Launcher:
    """Calls a stepper's method on what the host has planned.

    The method may not read a tensor's value, nor anything that changes between steps except its arguments and the
    cache. An argument is a `Pass`, a scalar tensor, a hashable constant, a tensor with the rows on its first axis, as
    every result is, or a tuple of such. For graphs and compiled code, the rows are padded and cut back.
    """

    def __init__(self, device: torch.device, sampler: Sampler) -> None:
        self.device, self._compile = device, sampler.compile
        self.records = sampler.cuda_graphs and graphs.can_record(device)
        #: Whether shapes are padded to a few fixed ones.
        self.static = self._compile or self.records
        #: The most rows that the callers of this step have asked for.
        self.batch_size = 1
        self._pool, self._pool_size, self._least_pages = PagePool(0), 0, LEAST_PAGES
        self._graphs: dict[Hashable, graphs.Graph] = {}

    @property
    def may_read_values(self) -> bool:
        """Whether a method may look at its tensors after all, to leave out work."""
        return self.device.type == "cpu" and not self.static

    def bind(self, cache: PagedCache, decoder: Decoder) -> None:
        """Name the cache and the decoder of all later calls."""
        self._pool, self._graphs = cache.pool, {}
        self._least_pages = LEAST_PAGES_IN_PLACE if decoder.reads_pages_in_place else LEAST_PAGES

    def __call__(self, method: Callable[..., Result], *args: Any) -> Result:
        return self._launch(method, self.compiled(method), args)

    def several_passes(self, method: Callable[..., Result], *args: Any) -> Result:
        """As a call, but `method` is only recorded. It runs each of its passes through `compiled`."""
        return self._launch(method, method, args)

    def compiled(self, method: Callable[..., Result]) -> Callable[..., Result]:
        # A first pass allocates the cache, which compiled code may not do.
        return partial(_call_compiled, method) if self._compile and self._pool.layers else method

    def _launch(self, method: Callable[..., Any], runnable: Callable[..., Result], args: tuple[Any, ...]) -> Result:
        if not self.static:
            return runnable(*(args if self.device.type == "cpu" else self._upload(args)))
        if any(isinstance(arg, Pass) and not isinstance(arg.layout, PagedLayout) for arg in args):
            return method(*self._upload(args))  # over a cache of the stepper's own
        if any(isinstance(arg, SteeredChooser) for arg in args):  # It reads tokens on the host.
            return method(*self._upload(args))
        rows, padded = _count_rows(args), self._pad(args)
        if self.records and (self._pool.layers or not self._compile):
            results = self._replay(_signature((method, *padded)), runnable, padded)
        else:
            results = runnable(*self._upload(padded))
        return map_tensors(lambda result: result if result.shape[0] == rows else result[:rows], results)

    def _replay(self, key: Hashable, runnable: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if self._pool.size != self._pool_size:  # it has moved
            self._pool_size, self._graphs = self._pool.size, {}
        if key not in self._graphs:
            try:
                self._graphs[key] = graphs.Graph(runnable, args, self.device, self._graphs.values())
            except graphs.RecordingError as error:
                log.warning(f"Decoding goes on without CUDA graphs, more slowly: {error}")
                self.records = False
                return runnable(*self._upload(args))
        return self._graphs[key](args)

    def _pad(self, arg: Any) -> Any:
        """Recording a graph is fast and `torch.compile` is slow, so compiled code gets fewer, larger shapes."""
        if isinstance(arg, Tensor):
            return pad_rows(arg, self._padded_rows(arg.shape[0])) if arg.ndim else arg
        if isinstance(arg, Pass) and isinstance(layout := arg.layout, PagedLayout):
            (rows, pages), width = layout.table.shape, power_of_two(layout.width)
            rows = self._padded_rows(rows)
            tokens = rows * width if self._compile else round_up(arg.token_ids.shape[0])
            layout = layout.padded(tokens, rows, width, max(self._least_pages, power_of_two(pages)))
            return Pass(pad_rows(arg.token_ids, tokens), layout)
        if isinstance(arg, tuple):
            items = [self._pad(item) for item in arg]
            return type(arg)(*items) if hasattr(arg, "_fields") else tuple(items)
        return arg

    def _padded_rows(self, rows: int) -> int:
        if rows > self.batch_size:
            return power_of_two(rows)
        return self.batch_size if self._compile else min(self.batch_size, power_of_two(rows))

    def _upload(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return map_tensors(partial(upload, device=self.device), args)


def _call_compiled(method: Callable[..., Any], *args: Any) -> Any:
    # Copies, so that no graph depends on which arguments happen to be views of one another.
    args = map_tensors(lambda tensor: tensor.clone(memory_format=torch.contiguous_format), args)
    for arg in args:
        if isinstance(arg, Pass) and isinstance(arg.layout, PagedLayout):
            may_vary(arg.layout.table, 1)
    return call_compiled(method, *args)


def _count_rows(args: tuple[Any, ...]) -> int:
    rows = next((arg.shape[0] for arg in args if isinstance(arg, Tensor) and arg.ndim), None)
    if rows is None:
        raise TypeError("To pad a step, `launch` needs an argument that is a tensor with one entry for each row.")
    return rows


def _signature(arg: Any) -> Hashable:
    if isinstance(arg, Tensor):
        return arg.shape, arg.dtype, arg.is_cpu
    if isinstance(arg, Pass) and isinstance(arg.layout, PagedLayout):
        return arg.token_ids.shape, arg.token_ids.dtype, arg.layout.width, arg.layout.table.shape
    if isinstance(arg, tuple):
        return tuple(map(_signature, arg))
    if isinstance(arg, Sampler):
        return id(arg)  # a stepper's own or the greedy one, and perhaps not hashable
    # A bound method would tie its stepper into a cycle, and keep the cache until the next garbage collection.
    return getattr(arg, "__func__", arg)
