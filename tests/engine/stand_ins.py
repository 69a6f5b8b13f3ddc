"""What a GPU would show of a decoding step, on a machine without one."""

from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Recorder(TorchDispatchMode):
    """Like a CUDA graph, it replays the operators on the tensors that it met, and none of the Python between them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, tensors_in(result)))
        return result

    def replay(self):
        for operator, args, kwargs, results in self.calls:
            for old, new in zip(results, tensors_in(operator(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record(call, device, pool):
    call()
    with Recorder() as recorder:
        results = call()
    return SimpleNamespace(replay=recorder.replay, pool=lambda: None), results


class Waits(TorchFunctionMode):
    """Lists where the host would wait, with the meta device for a GPU.

    A list that is read from there is all ones. Any other read raises, as a meta tensor has no values.
    """

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "tolist" and args[0].is_meta:
            self.found.append("read")
            return torch.ones(args[0].shape, dtype=args[0].dtype).tolist()
        result = function(*args, **kwargs)
        if any(x.is_meta for x in tensors_in(result if name != "__setitem__" else args)):
            from_host = any(x.is_cpu and (x.ndim or name == "to") for x in tensors_in(args))
            indices = args[1] if name in ("__getitem__", "__setitem__") else ()
            indices = indices if isinstance(indices, tuple) else (indices,)
            from_python = name in ("tensor", "new_tensor") or any(isinstance(x, list | range) for x in indices)
            by_mask = any(x.dtype == torch.bool for x in tensors_in(indices))
            if from_python or by_mask or (from_host and not kwargs.get("non_blocking")):
                self.found.append(name)
        return result
