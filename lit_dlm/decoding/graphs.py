"""CUDA graphs: the kernels of one call, recorded once and launched again at the cost of one."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lit_dlm.backbone.transfer import map_tensors
from lit_dlm.errors import first_line


class RecordingError(RuntimeError):
    """The call works, but a graph cannot hold it."""


class Graph:
    """`function`, for arguments of these shapes. Calling it again with the same ones must do no harm.

    Graphs that never run at the same time, its `siblings`, share their working memory.
    """

    _graph: torch.cuda.CUDAGraph

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], device: torch.device, siblings: Iterable["Graph"]
    ) -> None:
        inputs = map_tensors(Tensor.clone, args)
        self._inputs = _tensors(inputs)
        pool = next((sibling._graph.pool() for sibling in siblings), None)
        self._graph, self._results = record(lambda: function(*inputs), device, pool)

    def __call__(self, args: tuple[Any, ...]) -> Any:
        for place, tensor in zip(self._inputs, _tensors(args), strict=True):
            place.copy_(tensor)
        self._graph.replay()
        return map_tensors(Tensor.clone, self._results)  # the next replay writes over them


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def record(call: Callable[[], Any], device: torch.device, pool: Any) -> tuple[torch.cuda.CUDAGraph, Any]:
    # Autocast's cache would keep casts that were recorded and never run.
    autocast = torch.autocast(
        "cuda", torch.get_autocast_dtype("cuda"), enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False
    )
    with torch.cuda.device(device), autocast:
        graph, stream = torch.cuda.CUDAGraph(), _side_stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call()  # compiles and checks kernels, which cannot be recorded
            torch.cuda.synchronize()
            # cuBLAS's workspace has to lie in the graph's own pool: other code frees the shared one.
            torch._C._cuda_clearCublasWorkspaces()
            if pool is None:
                torch.cuda.empty_cache()  # the pools of dead graphs, which a recording cannot reclaim
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # other threads may go on using CUDA
            try:
                try:
                    results = call()
                finally:
                    graph.capture_end()
                    torch._C._cuda_clearCublasWorkspaces()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise RecordingError(first_line(error.__context__ or error)) from error
    return graph, results


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Recording needs one. There is only one, because each stream has cached memory of its own."""
    return torch.cuda.Stream(device)


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
