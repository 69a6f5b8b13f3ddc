"""Every launch configuration compiles for its GPU, and gives the right results."""

import itertools
from unittest import mock

import pytest
import torch

from lit_dlm_kernels.triton_backend import MAX_HEAD_SIZE, configs
from lit_dlm_kernels.triton_backend.configs import choose_configs, choose_decode_config
from tests.kernels.attention.layouts import decoding
from tests.kernels.harness import DEVICE, assert_equals_reference, attend, make_inputs
from tests.kernels.offline_compiler import SHARED_MEMORY, compile_kernels

# Each row of the tables of configs at its largest head, where it needs the most memory.
HEADS = [(torch.bfloat16, 64), (torch.bfloat16, 128), (torch.float32, 32), (torch.float32, 128)]
PADDED_HEADS = [(torch.float16, 24), (torch.float16, 96)]
QUICK = (90, torch.bfloat16, 64)


def shipped(architecture, element_size, head_size):
    """Every (kernel, config) that the launcher can choose for such heads."""
    limit = SHARED_MEMORY[architecture]
    training = choose_configs(element_size, head_size, limit)._asdict().items()
    steps = {choose_decode_config(element_size, head_size, pairs, limit) for pairs in range(1, 300)}
    return {*training, *(("decode", config) for config in steps), ("merge", None)}


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
@pytest.mark.parametrize("element_size", [2, 4])
def test_every_config_is_compiled_at_the_largest_head_that_takes_it(architecture, element_size):
    compiled = {
        size: shipped(architecture, element_size, size) for dtype, size in HEADS if dtype.itemsize == element_size
    }
    for head_size in range(1, MAX_HEAD_SIZE + 1):
        covered = set().union(*(pairs for size, pairs in compiled.items() if size >= head_size))
        assert shipped(architecture, element_size, head_size) <= covered


def targets():
    for architecture, head in [*itertools.product(SHARED_MEMORY, HEADS), *itertools.product([90], PADDED_HEADS)]:
        yield pytest.param(architecture, *head, marks=() if (architecture, *head) == QUICK else pytest.mark.slow)


@pytest.mark.parametrize(("architecture", "dtype", "head_size"), list(targets()), ids=str)
def test_kernels_compile_to_the_right_instructions_within_shared_memory(
    with_compiler, record_property, architecture, dtype, head_size
):
    kernels = with_compiler(compile_kernels, architecture, dtype, head_size)
    assert {(kernel.name, kernel.config) for kernel in kernels} == shipped(architecture, dtype.itemsize, head_size)
    for kernel in kernels:
        usage = f"{kernel.registers} registers, {kernel.spilled_bytes} bytes spilled"
        record_property(f"{kernel.name} {kernel.config}", usage)
        assert kernel.shared_memory <= SHARED_MEMORY[architecture]
        assert not kernel.instructions & {"atom", "red"}
        # In fp32 the tensor cores would mean tf32.
        multiplies_16_bits = dtype != torch.float32 and kernel.name != "merge"
        assert bool(kernel.instructions & {"mma", "wgmma"}) == multiplies_16_bits
        # wgmma takes 64 rows at a time, which the smallest tile of decoding does not have.
        if architecture == 90 and multiplies_16_bits and (kernel.name != "decode" or kernel.config.query_tile >= 64):
            assert "wgmma" in kernel.instructions


def attend_as_on(architecture, backend, layout, inputs):
    limit = SHARED_MEMORY[architecture]
    if DEVICE == "cuda":
        limit = min(limit, configs.shared_memory(torch.device(DEVICE)))
    with mock.patch.object(configs, "shared_memory", return_value=limit):
        return attend(backend, layout, inputs)


@pytest.mark.slow_if(lambda architecture: architecture != 90)
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
@pytest.mark.parametrize(
    ("backend", "queries"), [("triton", 130), ("triton_no_grad", 3), ("triton_no_grad", 20), ("triton_no_grad", 40)]
)
def test_the_tiles_of_each_card_equal_the_reference(with_triton, architecture, backend, queries):
    layout = decoding([130], queries, causal=True)
    inputs = make_inputs(layout, torch.float16, head_size=128)
    assert_equals_reference(with_triton(attend_as_on, architecture, backend, layout, inputs), layout, inputs)
