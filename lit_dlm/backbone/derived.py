"""What is made from a model's weights, and lasts as long as they stay the same."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import nn

Value = TypeVar("Value")


def weights_version(module: nn.Module, *, buffers: bool = False) -> int:
    """Changes when a parameter is written to, replaced or moved. Fused optimisers and `.data` go unnoticed."""
    # `module.parameters()` builds every name on its way, which takes several times as long.
    modules: list[Any] = [module]
    tensors: list[Any] = []
    for part in modules:
        if part is not None:
            modules += part._modules.values()
            tensors += part._parameters.values()
            tensors += part._buffers.values() if buffers else ()
    with torch._C.DisableTorchFunctionSubclass():  # A compact parameter stays so.
        return hash(tuple((x.data_ptr(), 0 if x.is_inference() else x._version) for x in tensors if x is not None))


class Derived(Generic[Value]):
    """Values by key, for one version of the weights. Threads may share it, and a copied model gets an empty one."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._version: Hashable = None
        self._values: dict[Hashable, Value] = {}

    def get(self, version: Hashable, key: Hashable, make: Callable[[], Value]) -> Value:
        with self._lock:
            if version != self._version:
                self._version, self._values = version, {}
            values = self._values
            if key not in values:
                values[key] = make()
            return values[key]

    def clear(self) -> None:
        self._values = {}

    def __reduce__(self) -> Any:
        return Derived, ()
