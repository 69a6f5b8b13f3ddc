"""Layers in a training pass: compiled one by one, and recomputed in the backward pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lit_dlm.backbone.compiling import call_compiled_layer

#: True keeps only a layer's input. `selective` keeps the outputs of attention and the matmuls too.
Checkpointing = bool | Literal["selective"]

EXPENSIVE = {
    "aten::mm",
    "aten::addmm",
    "aten::_scaled_mm",
    "mkldnn::_linear_pointwise",
    "lit_dlm::span_attention_forward",
    "_c10d_functional::all_to_all_single",
}

_IS_COMPILED = ContextVar("compiles_layers", default=False)


@contextmanager
def compiling_layers(is_on: bool) -> Iterator[None]:
    outer = _IS_COMPILED.set(is_on)
    try:
        yield
    finally:
        _IS_COMPILED.reset(outer)


@contextmanager
def training_layers(layers: Iterable[nn.Module], checkpointing: Checkpointing = False) -> Iterator[None]:
    """Inside it, each layer's `forward` goes through `run_layer`. FSDP's hooks stay outside of that."""
    checkpointing = torch.is_grad_enabled() and checkpointing
    is_wanted = not torch.compiler.is_compiling() and (checkpointing or _IS_COMPILED.get())
    wrapped = [(layer, vars(layer).get("forward")) for layer in layers] if is_wanted else []
    for layer, own in wrapped:
        function, *bound = (own,) if own else (type(layer).forward, layer)
        layer.forward = partial(run_layer, function, layer.training and checkpointing, *bound)
    # With autocast's cache, the recomputation would not run the same operators.
    had_cache = checkpointing == "selective" and is_wanted and torch.is_autocast_cache_enabled()
    if had_cache:
        torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        if had_cache:
            torch.set_autocast_cache_enabled(True)
        for layer, own in wrapped:
            del layer.forward
            if own:
                layer.forward = own


def run_layer(function: Callable[..., Any], checkpointing: Checkpointing, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`. Like layers share their graphs, so compiling takes no longer for more of them."""
    if not torch.compiler.is_compiling() and _IS_COMPILED.get():
        return call_compiled_layer(_checkpointed, function, checkpointing, *args, **kwargs)
    return _checkpointed(function, checkpointing, *args, **kwargs)


def _checkpointed(function: Callable[..., Any], checkpointing: Checkpointing, *args: Any, **kwargs: Any) -> Any:
    if not checkpointing:
        return function(*args, **kwargs)
    if checkpointing == "selective":
        return checkpoint(function, *args, use_reentrant=False, context_fn=_keeping_expensive, **kwargs)
    return checkpoint(function, *args, use_reentrant=False, **kwargs)


def _policy(_: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    is_expensive = operator.name().partition(".")[0] in EXPENSIVE
    return CheckpointPolicy.MUST_SAVE if is_expensive else CheckpointPolicy.PREFER_RECOMPUTE


_keeping_expensive = partial(create_selective_checkpoint_contexts, _policy)
