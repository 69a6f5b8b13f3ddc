"""The schedulers that a model keeps between calls."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import nn

from lit_dlm.backbone.derived import Derived, weights_version
from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.scaling.matmuls import autocast_dtype
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.scheduling.scheduler import Scheduler


class Schedulers:
    """Each lasts until a weight of the model changes. A copied model starts without any."""

    def __init__(self) -> None:
        self._shared = Derived[Scheduler]()
        self._all = WeakSet([self._shared])

    def source(
        self, model: nn.Module, backbone: Backbone, cache_tokens: int | None = None
    ) -> Callable[[Sampler], Scheduler]:
        """Gives the scheduler for a request. With `cache_tokens` that is the caller's own, and ends with the source."""
        kept = self._shared if cache_tokens is None else Derived[Scheduler]()
        self._all.add(kept)
        return partial(_current, kept, model, backbone, cache_tokens)

    def clear(self) -> None:
        for kept in list(self._all):
            kept.clear()

    def __reduce__(self) -> Any:
        return Schedulers, ()


def _current(
    kept: Derived[Scheduler], model: nn.Module, backbone: Backbone, cache_tokens: int | None, sampler: Sampler
) -> Scheduler:
    version = weights_version(model, buffers=True), backbone.updates, backbone.attention_backend, backbone.may_fuse
    # A pool has one dtype, and autocast or the plain decoder may write another than the fused ones.
    key, make = (autocast_dtype(backbone.device), sampler.compile), partial(Scheduler, backbone, cache_tokens)
    if kept.get(version, key, make).fault is not None:
        kept.clear()
    scheduler = kept.get(version, key, make)
    return make() if scheduler.is_stepping_here else scheduler  # a stepper that generates would wait for itself
