"""CUDA graphs: the kernels of one call, recorded once and launched again at the cost of one."""

import ctypes
import threading
from collections.abc import Callable, Iterable
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lit_dlm.backbone.transfer import map_tensors, tensors_in
from lit_dlm.errors import first_line

ALIGNMENT = 16  # bytes. Triton compiles a kernel again for a pointer without it
_RECORDING = threading.Lock()  # all recordings of a device share one stream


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
        given = tensors_in(args)
        sizes = [-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT * tensor.is_cpu for tensor in given]
        *self._offsets, total = accumulate(sizes, initial=0)
        self._uploaded = torch.empty(total, dtype=torch.uint8, device=device)
        self._inputs = [
            self._uploaded[at : at + x.nbytes].view(x.dtype).view(x.shape) if x.is_cpu else x.clone()
            for x, at in zip(given, self._offsets, strict=True)
        ]
        self._fill(given)
        places = iter(self._inputs)
        inputs = map_tensors(lambda _: next(places), args)
        pool = next((sibling._graph.pool() for sibling in siblings), None)
        with _RECORDING:
            self._graph, self._results = record(lambda: function(*inputs), device, pool)

    def __call__(self, args: tuple[Any, ...]) -> Any:
        self._fill(tensors_in(args))
        self._graph.replay()
        return map_tensors(Tensor.clone, self._results)  # the next replay writes over them

    def _fill(self, given: list[Tensor]) -> None:
        """All that comes from the host goes up in one copy. Shapes and dtypes must be those of the recording."""
        # A new buffer each time, as the last copy may still be waiting. torch keeps pinned memory for reuse.
        staged = torch.empty(self._uploaded.shape, dtype=torch.uint8, pin_memory=self._uploaded.is_cuda)
        start = staged.data_ptr()
        for tensor, place, at in zip(given, self._inputs, self._offsets, strict=True):
            if tensor.is_cpu:
                whole = tensor.contiguous()
                assert whole.nbytes == place.nbytes
                ctypes.memmove(start + at, whole.data_ptr(), place.nbytes)  # quicker than a view and `copy_`
            else:
                place.copy_(tensor)
        self._uploaded.copy_(staged, non_blocking=True)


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
