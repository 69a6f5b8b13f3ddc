"""A trial run of the Triton path, since a driver, compiler or GPU that we have not met may break it."""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from lit_dlm_kernels.reference import reference_attention
from lit_dlm_kernels.spans import Spans
from lit_dlm_kernels.triton_backend import triton_attention

# As a share of the largest value: several times the dtype's rounding error, and in fp32 below tf32's.
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 5e-5}


@functools.cache
def triton_passes_check(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether Triton agrees with the reference. If it does not, warn with the cause."""
    # A new thread has none of the caller's grad mode, autocast or activation checkpointing hooks.
    with ThreadPoolExecutor(max_workers=1) as thread:
        error = thread.submit(_compare_with_reference, device, dtype, head_size).exception()
    if error is not None:
        warnings.warn(
            f"Triton span attention failed its check on {device} for {dtype} heads of size {head_size}, "
            f"so the slower PyTorch path is used. {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
    return error is None


def _compare_with_reference(device: torch.device, dtype: torch.dtype, head_size: int) -> None:
    """Training, then decoding with each size of tile. There are full, edge and unseen tiles, and empty queries."""
    generator = torch.Generator().manual_seed(0)
    # The keys of the last case are too few to split.
    cases = [(True, 150, 400), (False, 3, 400), (False, 20, 400), (False, 40, 400), (False, 3, 30)]
    for training, queries, key_length in cases:
        ranges = torch.tensor([[(0, 130 + i // 2, 390 - i // 8, 399) for i in range(queries)]], device="cpu")
        ranges[:, -1] = 0
        inputs = [
            torch.randn(1, length, heads, head_size, generator=generator, device="cpu").to(dtype).transpose(1, 2)
            for heads, length in ((4, queries), (2, key_length), (2, key_length), (4, queries))
        ]
        expected = _run(reference_attention, [x.double() for x in inputs], Spans(ranges, key_length), training)
        actual = _run(triton_attention, [x.to(device) for x in inputs], Spans(ranges.to(device), key_length), training)
        for name, wanted in expected.items():
            error = ((actual[name].cpu() - wanted).abs().max() / wanted.abs().max()).item()
            if not error <= TOLERANCES[dtype]:  # Written so that NaN fails.
                raise ArithmeticError(f"{name} is off by {error:.1e} of its largest value.")


def _run(attention: Callable[..., Tensor], inputs: list[Tensor], spans: Spans, training: bool) -> dict[str, Tensor]:
    """(q, k, v, d_out) → the output and, in training, the gradients, by name."""
    *qkv, d_out = inputs
    qkv = [x.detach().requires_grad_(training) for x in qkv]
    out = attention(*qkv, spans, d_out.shape[-1] ** -0.5)
    if not training:
        return {"the decoding output": out}
    dq, dk, dv = torch.autograd.grad(out, qkv, d_out)
    return {"output": out.detach(), "dq": dq, "dk": dk, "dv": dv}
