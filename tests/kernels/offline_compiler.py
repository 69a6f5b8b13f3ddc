"""Compile the kernels for a GPU that is not here, with the arguments that the launcher really passes."""

import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from lit_dlm_kernels import Spans

# Bytes for each thread block, from the CUDA programming guide's table of compute capabilities.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


class Compiled(NamedTuple):
    name: str
    instructions: set[str]
    shared_memory: int
    registers: int
    spilled_bytes: int


def compile_kernels(architecture, dtype, head_size, queries=256, backward=True):
    """Run the launcher on CPU tensors, with a stand-in driver and each launch cut short after compiling."""
    import triton
    from triton.backends.compiler import GPUTarget

    from lit_dlm_kernels.triton_backend import configs, launch

    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps one compiler for each device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    binaries, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, **options):
        binaries.append(run(kernel, *args, **options | {"warmup": True}))

    q, k, v = (
        torch.zeros(1, length, heads, head_size, dtype=dtype, requires_grad=True).transpose(1, 2)
        for length, heads in ((queries, 4), (256, 2), (256, 2))
    )
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(configs, "shared_memory", return_value=SHARED_MEMORY[architecture]),
    ):
        out = launch.TritonAttention.apply(q, k, v, Spans(torch.zeros(1, queries, 4, dtype=int), 256), 1.0)
        if backward:
            out.backward(torch.zeros_like(out))
    return [_describe(binary, triton.knobs.nvidia.cuobjdump.path) for binary in binaries]


def _describe(binary, cuobjdump):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([cuobjdump, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    instructions = set(re.findall(r"(?<![\w./])([a-z]+)\.[a-z]", binary.asm["ptx"]))
    return Compiled(binary.name, instructions, binary.metadata.shared, registers, stack)
