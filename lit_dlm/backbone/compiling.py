"""`torch.compile`, as training and decoding use it."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

# Each batch size, width of a step and model in the process counts against this. torch's own limit is 8.
MOST_VARIANTS = 128


def call_compiled(method: Callable[..., Any], *args: Any) -> Any:
    """`method(*args)` as one graph. Sizes are fixed, apart from those marked by `may_vary`."""
    with _settings():
        return _compiled(method.__func__)(method.__self__, *args)  # type: ignore[attr-defined]


def call_compiled_layer(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """As one graph. A size that has changed once may vary from then on."""
    # Under DDP, gradients are reduced between the layers already, so no graph needs to be cut for that.
    with _settings(), torch._dynamo.config.patch(optimize_ddp=False):
        return _compiled(function, dynamic=None)(*args, **kwargs)


def may_vary(tensor: Tensor, dim: int = 0) -> Tensor:
    """Have one graph serve every size of this axis."""
    if tensor.ndim > dim:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


@cache
def _compiled(function: Callable[..., Any], dynamic: bool | None = False) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=dynamic)


def _settings() -> Any:
    # transformers' attention sets and restores a global, which torch would refuse inside a checkpointed layer.
    return torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS, skip_fwd_side_effects_in_bwd_under_checkpoint=True)
