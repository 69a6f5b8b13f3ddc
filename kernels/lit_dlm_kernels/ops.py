"""Span attention as custom operators, which `torch.compile` calls without looking inside.

Every choice that depends on a length is made inside an operator, so that one graph serves all lengths.
Results are stored token by token whatever the backend, since the compiler fixes their strides beforehand.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from lit_dlm_kernels.backends import may_use_triton, uses_triton
from lit_dlm_kernels.recent_spans import recall_spans
from lit_dlm_kernels.spans import Spans
from lit_dlm_kernels.tensors import by_token, empty_by_token, needs_gradient, scale_or_default
from lit_dlm_kernels.torch_backend import torch_attention
from lit_dlm_kernels.torch_backend.tiled import tiled_backward, tiled_forward
from lit_dlm_kernels.triton_backend import load_launcher, triton_attention
from lit_dlm_kernels.triton_backend.configs import configs_on
from lit_dlm_kernels.triton_backend.tile_lists import empty_training_lists, training_lists

# A compiled layer that is checkpointed asks for its lists again, when all else has let go of the pass's spans.
_awaiting_backward: deque[Spans] = deque(maxlen=4)


def traceable_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float | None, backend: str) -> Tensor:
    """It only reads `spans`, because a checkpointed function may not change an object from outside."""
    if not needs_gradient(q, k, v):
        return inference(q, k, v, spans.ranges, scale, backend)
    # Every layer asks for the same lists. Within a graph the compiler merges equal calls into one.
    lists = tile_lists(spans.ranges, spans.key_length, q.dtype, q.shape[3]) if may_use_triton(q, backend) else []
    return forward(q, k, v, spans.ranges, lists, scale, backend)[0]


@torch.library.custom_op("lit_dlm::span_attention_inference", mutates_args=())
def inference(q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, scale: float | None, backend: str) -> Tensor:
    """The output alone, which leaves a backend free to take its path for decoding."""
    attend = triton_attention if uses_triton(q, backend) else torch_attention
    with torch.autocast(q.device.type, enabled=False):
        return by_token(attend(q, k, v, recall_spans(ranges, k.shape[2]), scale_or_default(q, scale)))


@torch.library.custom_op("lit_dlm::span_tile_lists", mutates_args=())
def tile_lists(ranges: Tensor, key_length: int, dtype: torch.dtype, head_size: int) -> list[Tensor]:
    """What Triton's training kernels need of the ranges."""
    configs = configs_on(ranges.device, dtype, head_size)
    if (spans := Spans.owner_of(ranges, key_length)) is None:
        return training_lists(Spans.from_clipped(ranges, key_length), configs)
    if spans not in _awaiting_backward:
        _awaiting_backward.append(spans)
    # Copies, because compiled code may overwrite what an operator returns.
    return [x.clone() for x in spans.cached(training_lists, configs)]


@torch.library.custom_op("lit_dlm::span_attention_forward", mutates_args=())
def forward(
    q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, lists: list[Tensor], scale: float | None, backend: str
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp [B, H, Tq] in the form that the same backend's `backward` expects."""
    scale = scale_or_default(q, scale)
    if uses_triton(q, backend):
        return load_launcher(q).forward(q, k, v, lists, scale)
    out, log_sum_exp = tiled_forward(q, k, v, recall_spans(ranges, k.shape[2]), scale)
    return by_token(out), log_sum_exp.contiguous()


@torch.library.custom_op("lit_dlm::span_attention_backward", mutates_args=())
def backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sum_exp: Tensor,
    ranges: Tensor,
    lists: list[Tensor],
    scale: float | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv."""
    scale = scale_or_default(q, scale)
    if uses_triton(q, backend):
        return load_launcher(q).backward(d_out, q, k, v, out, log_sum_exp, lists, scale)
    dq, dk, dv = tiled_backward(d_out, q, k, v, out, log_sum_exp, recall_spans(ranges, k.shape[2]), scale)
    return by_token(dq), by_token(dk), by_token(dv)


@inference.register_fake
def _fake_inference(q: Tensor, *_: Any) -> Tensor:
    return empty_by_token(q)


@tile_lists.register_fake
def _fake_tile_lists(ranges: Tensor, key_length: int, dtype: torch.dtype, head_size: int) -> list[Tensor]:
    return empty_training_lists(ranges, key_length, configs_on(ranges.device, dtype, head_size))


@forward.register_fake
def _fake_forward(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_by_token(q), q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


@backward.register_fake
def _fake_backward(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return empty_by_token(q), empty_by_token(k), empty_by_token(v)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, ranges, lists, ctx.scale, ctx.backend = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(q, k, v, *output, ranges, *lists)


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Any, ...]:
    q, k, v, out, log_sum_exp, ranges, *lists = ctx.saved_tensors
    gradients = backward(d_out, q, k, v, out, log_sum_exp, ranges, lists, ctx.scale, ctx.backend)
    return *gradients, None, [None] * len(lists), None, None


forward.register_autograd(_differentiate, setup_context=_save_for_backward)
