"""Taking what the host has planned to the device."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor


def int_tensor(values: Any, shape: tuple[int, ...] | None = None) -> Tensor:
    """Lists of ints as an int64 tensor on the host, in a third of the time of `torch.tensor`."""
    array = np.array(values, dtype=np.int64)
    return torch.from_numpy(array if shape is None else array.reshape(shape))


def pad_rows(tensor: Tensor, length: int, value: int | None = None) -> Tensor:
    """Up to `length` rows, with `value` or else with copies of the last."""
    rows, *others = tensor.shape
    if rows == length:
        return tensor
    shape = length - rows, *others
    return torch.cat([tensor, tensor[-1:].expand(shape) if value is None else tensor.new_full(shape, value)])


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without waiting for the work that a GPU still has queued."""
    if tensor.device == device:
        return tensor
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
    found = []
    for item in value if isinstance(value, tuple) else (value,):
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, tuple):
            found += tensors_in(item)
        elif _has_fields(item):
            found += [x for x in vars(item).values() if isinstance(x, Tensor)]
    return found


def _has_fields(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")
