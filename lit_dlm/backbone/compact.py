"""fp32 parameters whose values are exactly bf16, held in half the memory until something other than a decoder asks."""

import ctypes
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lit_dlm_kernels import cpu

SMALLEST_COMPACT = 2**16  # weights. Smaller matrices stay in the processor's cache, and gain nothing

_raw = torch._C.DisableTorchFunctionSubclass
_lock = threading.Lock()
_PROPERTIES = ("shape", "ndim", "device", "layout", "requires_grad", "grad", "grad_fn", "is_leaf", "_version")
_KINDS = ("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_quantized", "is_nested")
#: What needs no values, and has the same answer in both dtypes.
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, *_KINDS)),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.nelement, Tensor.stride, Tensor.__len__, Tensor.__hash__),
    *(Tensor.is_floating_point, Tensor.is_complex, Tensor.is_contiguous, Tensor.is_inference),
    *(Tensor.requires_grad_, Tensor.requires_grad.__set__, torch._has_compatible_shallow_copy_type),  # type: ignore[attr-defined]
}


class CompactParameter(nn.Parameter):
    """Says that it is fp32, and holds bf16. Using its values, except to decode, makes it an ordinary parameter."""

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # torch.compile has widened the parameter by looking at it, before it traces this.
        if torch.compiler.is_dynamo_compiling() or func in _METADATA:
            with _raw():
                return func(*args, **kwargs)
        if func == Tensor.dtype.__get__:  # type: ignore[attr-defined]
            return torch.float32
        # `Module.to` converts every parameter and assigns the result, also when there is nothing to change.
        if func in (Tensor.to, Tensor.cpu, Tensor.float) and not any(isinstance(x, Tensor) for x in args[1:]):
            stand_in = torch.empty(0, 0, dtype=torch.float32, device="cpu")
            if "memory_format" not in kwargs and func(stand_in, *args[1:], **kwargs) is stand_in:
                return args[0]
        if func == Tensor.data.__set__ and args[0] is args[1]:  # type: ignore[attr-defined]
            return None
        # A drafter decodes with the target's head, or with some of its rows.
        if func is Tensor.__getitem__ and _is_a_copy_of_rows(*args):
            return stored(args[0])[args[1]].float()
        if func is F.linear and len(args) == 2 and not kwargs and _is_a_decoding_matmul(*args):
            return cpu.matmul(args[0], cpu.Matrix(stored(args[1])))
        for argument in tree_leaves((args, kwargs)):
            widen(argument)
        return func(*args, **kwargs)

    def detach(self) -> Tensor:
        detached = widen(self).detach()
        # `nn.Parameter(weight)` has seen a subclass by now, and insists that `detach` keeps the weight's type.
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        return detached.as_subclass(nn.Parameter) if caller.f_code is nn.Parameter.__new__.__code__ else detached  # type: ignore[union-attr]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = stored(self).clone()
        kind = CompactParameter if values.dtype == torch.bfloat16 else nn.Parameter
        return memo.setdefault(id(self), kind(values, self.requires_grad))


def compact(module: nn.Module) -> None:
    """Hold the large matrices in bf16 where that loses nothing. Views of them, taken before, no longer follow them."""
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter and parameter.grad is None and gains_from_bf16(parameter):
            parameter.data = parameter.data.bfloat16()
            parameter.__class__ = CompactParameter
    _return_freed_memory()


def gains_from_bf16(weight: Tensor) -> bool:
    """Whether this is a large fp32 matrix on the CPU whose values are all exactly bf16."""
    is_plain = weight.is_cpu and weight.dtype == torch.float32 and weight.ndim == 2 and weight.is_contiguous()
    if not is_plain or weight.numel() < SMALLEST_COMPACT:
        return False
    low_halves = weight.detach().view(torch.int16)[:, sys.byteorder == "big" :: 2]
    return not low_halves[0].any() and not low_halves.count_nonzero()


def stored(parameter: Tensor) -> Tensor:
    """A parameter's memory as it is now, in bf16 for a compact one. It stays valid for as long as it is held."""
    with _raw():
        return Tensor.detach(parameter)


def widen(weight: Any) -> Any:
    """Turn `weight` into an ordinary parameter if it is a compact one, and return it."""
    if type(weight) is CompactParameter:
        # It may be trained later, so it must not become an inference tensor.
        with _lock, _raw(), torch.inference_mode(False):
            weight.data = weight.data.float()
            weight.__class__ = nn.Parameter  # type: ignore[assignment]
    return weight


def _is_a_copy_of_rows(table: Tensor, index: Any) -> bool:
    needs_gradient = table.requires_grad and torch.is_grad_enabled()
    return type(index) is Tensor and index.ndim > 0 and not needs_gradient


def _is_a_decoding_matmul(x: Tensor, weight: Tensor) -> bool:
    is_plain = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and x.shape[-1:] == weight.shape[1:]
    return is_plain and torch.is_inference_mode_enabled() and not torch.is_autocast_enabled("cpu")


def _return_freed_memory() -> None:
    """glibc would keep the memory of the fp32 matrices, which lies between blocks that are still in use."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
