"""Tile sizes and launch settings. A fixed table, so that every entry can be compiled without a GPU."""

from typing import NamedTuple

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


def choose_configs(element_size: int, head_size: int, query_length: int, shared_memory: int) -> Configs:
    """Settings for the three kernels. `element_size` and `shared_memory` are in bytes."""
    if element_size == 4:
        # True fp32 products do without the tensor cores, and hold their operands in registers.
        configs = Configs(*3 * [Config(32, 32, 4 if head_size <= 32 else 8, 1)])
    elif head_size <= 64:
        configs = Configs(Config(128, 64, 8, 3), Config(64, 64, 4, 3), Config(64, 64, 4, 3))
    elif shared_memory >= LARGE_SHARED_MEMORY:
        configs = Configs(Config(128, 64, 8, 3), Config(128, 64, 8, 2), Config(32, 128, 8, 3))
    else:
        configs = Configs(Config(64, 64, 4, 2), Config(64, 32, 4, 2), Config(32, 64, 4, 2))
    if query_length <= MIN_TILE:
        return configs._replace(forward=configs.forward._replace(query_tile=MIN_TILE, warps=4, stages=2))
    return configs
