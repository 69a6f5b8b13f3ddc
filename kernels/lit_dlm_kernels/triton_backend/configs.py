"""Tile sizes and launch settings. A fixed table, so that every entry can be compiled without a GPU."""

from typing import NamedTuple

import torch

from lit_dlm_kernels.sizes import power_of_two

# For each program. These also tell the cards apart: sm_86 and sm_89 have less than either, 99 KiB.
SM_90_SHARED_MEMORY = 227 * 1024
SM_80_SHARED_MEMORY = 163 * 1024
# The smallest matrix that `tl.dot` multiplies.
MIN_TILE = 16
# With more queries in a row, tile lists skip more work than splitting the keys gains.
MAX_DECODE_QUERIES = 128
# The merging kernel holds all the parts of a query at once.
MAX_SPLITS = 64
MERGE_WARPS = 4
# A second program has loads in flight while the first one computes.
PROGRAMS_PER_MULTIPROCESSOR = 2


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
    """Settings for the three training kernels. `element_size` and `shared_memory` are in bytes."""
    if element_size == 4:
        # True fp32 products do without the tensor cores, and hold their operands in registers.
        return Configs(*3 * [Config(32, 32, 4 if head_size <= 32 else 8, 1)])
    if head_size <= 64:
        return Configs(Config(128, 64, 8, 3), Config(64, 64, 4, 3), Config(64, 64, 4, 3))
    if shared_memory >= SM_90_SHARED_MEMORY:
        return Configs(Config(128, 64, 8, 3), Config(128, 64, 8, 2), Config(32, 128, 8, 3))
    # Without wgmma the operands pass through registers, and larger tiles spill.
    if shared_memory >= SM_80_SHARED_MEMORY:
        return Configs(Config(128, 32, 8, 3), Config(128, 32, 8, 3), Config(32, 64, 8, 2))
    return Configs(Config(64, 64, 4, 2), Config(64, 32, 4, 2), Config(32, 128, 8, 2))


def choose_decode_config(element_size: int, head_size: int, pairs: int, shared_memory: int) -> Config:
    """Settings for decoding. `pairs` is the number of queries in a row times the heads in a group."""
    if element_size == 4:
        return Config(MIN_TILE, 32, 4, 1) if pairs <= MIN_TILE else Config(32, 32, 8, 1)
    # Large heads take the largest tiles of keys that do not spill.
    if head_size <= 64:
        small, medium, large = Config(MIN_TILE, 64, 4, 3), Config(64, 64, 4, 3), Config(128, 64, 8, 3)
    elif shared_memory >= SM_80_SHARED_MEMORY:
        small, medium, large = Config(MIN_TILE, 64, 4, 3), Config(64, 32, 4, 3), Config(128, 64, 8, 3)
    else:
        small, medium, large = Config(MIN_TILE, 64, 4, 2), Config(64, 64, 8, 2), Config(128, 32, 8, 3)
    return small if pairs <= small.query_tile else medium if pairs <= medium.query_tile else large


def choose_splits(programs: int, key_tiles: int, multiprocessors: int) -> int:
    """Into how many parts to cut the keys, so that `programs` for each part fill the GPU."""
    return max(1, min(PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // programs, key_tiles, MAX_SPLITS))


def padded_width(head_size: int) -> int:
    """The width of a tile is a power of two."""
    return max(MIN_TILE, power_of_two(head_size))


def configs_on(device: torch.device, dtype: torch.dtype, head_size: int) -> Configs:
    """They depend on no length, so that a compiled graph knows the shapes of its tile lists."""
    return choose_configs(dtype.itemsize, head_size, shared_memory(device))


def shared_memory(device: torch.device) -> int:
    """The bytes that one program may use. The interpreter takes the settings of sm_90."""
    if device.type != "cuda":
        return SM_90_SHARED_MEMORY
    return getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 0)


def multiprocessors(device: torch.device) -> int:
    """The interpreter takes a few, which is enough to split the keys."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8
