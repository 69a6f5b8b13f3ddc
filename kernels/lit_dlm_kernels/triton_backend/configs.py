"""Tile sizes and launch settings. A fixed table, so that every entry can be compiled without a GPU."""

from typing import NamedTuple

import torch

# sm_80 has 163 KiB for each program and sm_90 227 KiB. sm_86 and sm_89 have 99 KiB.
LARGE_SHARED_MEMORY = 160 * 1024
# The smallest matrix that `tl.dot` multiplies.
MIN_TILE = 16


class Config(NamedTuple):
    query_tile: int
    key_tile: int
    warps: int
    stages: int


class Configs(NamedTuple):
    forward: Config
    query_gradient: Config
    key_gradient: Config


def choose_configs(element_size: int, head_size: int, shared_memory: int) -> Configs:
    """Settings for the three kernels. `element_size` and `shared_memory` are in bytes."""
    if element_size == 4:
        # True fp32 products do without the tensor cores, and hold their operands in registers.
        return Configs(*3 * [Config(32, 32, 4 if head_size <= 32 else 8, 1)])
    if head_size <= 64:
        return Configs(Config(128, 64, 8, 3), Config(64, 64, 4, 3), Config(64, 64, 4, 3))
    if shared_memory >= LARGE_SHARED_MEMORY:
        return Configs(Config(128, 64, 8, 3), Config(128, 64, 8, 2), Config(32, 128, 8, 3))
    return Configs(Config(64, 64, 4, 2), Config(64, 32, 4, 2), Config(32, 64, 4, 2))


def configs_on(device: torch.device, dtype: torch.dtype, head_size: int) -> Configs:
    """They depend on no length, so that a compiled graph knows the shapes of its tile lists."""
    return choose_configs(dtype.itemsize, head_size, shared_memory(device))


def shared_memory(device: torch.device) -> int:
    """The bytes that one program may use. The interpreter takes the settings of the large GPUs."""
    if device.type != "cuda":
        return LARGE_SHARED_MEMORY
    return getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 0)
