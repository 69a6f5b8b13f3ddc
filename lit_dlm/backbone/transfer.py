"""Taking what the host has planned to the device."""

from collections.abc import Callable
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor


def integers(values: Any) -> Tensor:
    """`torch.tensor` for lists of ints, in a third of its time."""
    return torch.from_numpy(np.array(values, dtype=np.int64))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without waiting for the work that a GPU still has queued."""
    if not tensor.is_cpu or device.type in ("cpu", "mps") or torch.compiler.is_compiling():
        return tensor.to(device)
    return (tensor.contiguous().pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of `value` with `function` applied to the tensors in its tuples and dataclasses."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if _has_fields(value) and (changed := {k: function(x) for k, x in vars(value).items() if isinstance(x, Tensor)}):
        return replace(value, **changed)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    """Those that `map_tensors` visits, in its order."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [x for x in vars(value).values() if isinstance(x, Tensor)] if _has_fields(value) else []


def _has_fields(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)
