"""Inputs, runs and comparisons that the kernel tests share. They use a GPU when there is one."""

import os
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import torch

from lit_dlm_kernels import span_attention
from lit_dlm_kernels.torch_backend import dense

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RESULTS = ("out", "dq", "dk", "dv")
# For values of order 1. fp32's is far below what tf32 could meet.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def make_inputs(layout, dtype=torch.float32, heads=2, kv_heads=1, head_size=24):
    """q, k, v and d_out, stored token by token as a model's projections store them."""
    generator = torch.Generator().manual_seed(0)
    per_query, per_key = (len(layout.rows[0]), heads), (layout.key_length, kv_heads)
    return [
        torch.randn(len(layout.rows), *shape, head_size, generator=generator).to(dtype).transpose(1, 2)
        for shape in (per_query, per_key, per_key, per_query)
    ]


def attend(backend, layout, inputs, scale=None):
    """The output and the three gradients, by name.

    Besides the real backends there are "no_grad" and "triton_no_grad", the PyTorch and Triton paths as decoding meets
    them, which give only the output, and "portable", the PyTorch path with the dense kernels of other devices.
    """
    *qkv, d_out = (x.to(DEVICE) for x in inputs)
    spans = layout.spans(DEVICE)
    if backend.endswith("no_grad"):
        backend = "triton" if backend == "triton_no_grad" else "torch"
        with torch.no_grad():
            return {"out": span_attention(*qkv, spans, scale, backend).cpu()}
    kernels = nullcontext()
    if backend == "portable":
        backend = "torch"
        kernels = mock.patch.multiple(
            dense, fused_cpu_forward=dense.portable_forward, fused_cpu_backward=dense.portable_backward
        )
    qkv = [x.detach().requires_grad_() for x in qkv]
    with kernels:
        out = span_attention(*qkv, spans, scale, backend)
        results = out, *torch.autograd.grad(out, qkv, d_out)
    return {name: x.detach().cpu() for name, x in zip(RESULTS, results, strict=True)}


def assert_equals_reference(results, layout, inputs, scale=None):
    dtype = inputs[0].dtype
    expected = attend("reference", layout, [x.double() for x in inputs], scale)
    assert all(x.dtype == dtype for x in results.values())
    torch.testing.assert_close(
        {name: x.double() for name, x in results.items()},
        {name: expected[name] for name in results},
        atol=TOLERANCES[dtype],
        rtol=TOLERANCES[dtype],
    )


def call_here(function, *args, **kwargs):
    return function(*args, **kwargs)


def set_environment(variables):
    os.environ.update(variables)
    if variables.get("TRITON_INTERPRET") == "1":
        speed_up_the_interpreter()


def speed_up_the_interpreter():
    """Half of its time goes to two things that have no effect."""
    from triton.runtime import interpreter

    # It computes assertions against overflow, which it then drops outside its debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches `triton.language` anew for every call inside a kernel. Once for each module in a launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
