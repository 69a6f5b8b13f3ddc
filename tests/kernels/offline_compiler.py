"""Compile the kernels for a GPU that is not here, with the arguments that the launcher really passes.

`python -m tests.kernels.offline_compiler` prints the table of registers and spills in docs/engine/attention.md.
"""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from lit_dlm_kernels import Spans
from lit_dlm_kernels.triton_backend import configs
from lit_dlm_kernels.triton_backend.configs import Config

# Bytes for each thread block, from the CUDA programming guide's table of compute capabilities.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
GROUP_SIZE = 2
# One number of queries for each size of tile in decoding.
DECODE_QUERIES = {2: (8, 32, 64), 4: (8, 32)}


class Compiled(NamedTuple):
    name: str
    config: Config | None  # Only the tiled kernels of span attention have one.
    instructions: set[str]
    shared_memory: int
    registers: int
    spilled_bytes: int
    constants: dict
    ptx: str


@contextmanager
def compiling_for(architecture):
    """A stand-in driver, with which each launch is cut short after compiling. Yields a list of the distinct kernels."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps one compiler for each device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernels, seen, run = [], set(), triton.JITFunction.run

    def compile_only(kernel, *args, **options):
        binary = run(kernel, *args, **options | {"warmup": True})
        if binary.hash not in seen:
            seen.add(binary.hash)
            settings = [options.get(name) for name in ("QUERY_TILE", "KEY_TILE", "num_warps", "num_stages")]
            arguments = dict(zip(kernel.arg_names, args, strict=False)) | options
            constants = {name: value for name, value in arguments.items() if name.isupper() and len(name) > 2}
            config = Config(*settings) if all(settings) else None
            kernels.append(_describe(binary, config, constants, triton.knobs.nvidia.cuobjdump.path))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(configs, "shared_memory", return_value=SHARED_MEMORY[architecture]),
    ):
        yield kernels


def compile_kernels(architecture, dtype, head_size):
    """Run span attention's launcher on CPU tensors."""
    from lit_dlm_kernels.triton_backend import launch

    def inputs(queries):
        qkv = (
            torch.zeros(1, length, heads, head_size, dtype=dtype, requires_grad=True).transpose(1, 2)
            for length, heads in ((queries, 2 * GROUP_SIZE), (256, 2), (256, 2))
        )
        return *qkv, Spans(torch.zeros(1, queries, 4, dtype=int), 256), 1.0

    with compiling_for(architecture) as kernels:
        out = launch.TritonAttention.apply(*inputs(256))
        out.backward(torch.zeros_like(out))
        for queries in DECODE_QUERIES[dtype.itemsize]:
            launch.infer(*inputs(queries))
    return list({(kernel.name, kernel.config): kernel for kernel in kernels}.values())


def _describe(binary, config, constants, cuobjdump):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([cuobjdump, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = binary.asm["ptx"]
    instructions = set(re.findall(r"(?<![\w./])([a-z]+)\.[a-z]", ptx))
    return Compiled(binary.name, config, instructions, binary.metadata.shared, registers, stack, constants, ptx)


def print_table():
    columns = [(architecture, head_size) for architecture in (90, 80, 89) for head_size in (64, 128)]
    rows = {}
    for architecture, head_size in columns:
        for kernel in compile_kernels(architecture, torch.bfloat16, head_size):
            name = f"`decode`, tile of {kernel.config.query_tile}" if kernel.name == "decode" else f"`{kernel.name}`"
            rows.setdefault(name, []).append(f"{kernel.registers} / {kernel.spilled_bytes}")
    print("| Kernel |", " | ".join(f"sm_{architecture}, D = {size}" for architecture, size in columns), "|")
    print("|---" * (1 + len(columns)) + "|")
    for name in sorted(rows, key=lambda name: name == "`merge`"):
        print("|", " | ".join([name, *rows[name]]), "|")


if __name__ == "__main__":
    print_table()
