"""The tiles of the decoder's kernels: tuned ones from a table, and rules for the rest."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from lit_dlm_kernels.sizes import cdiv, power_of_two
from lit_dlm_kernels.triton_backend import configs

TABLE = Path(__file__).with_name("tiles.json")
# The largest tile of tokens. A wider pass is bound by arithmetic, at which cuBLAS is better.
MAX_TOKENS = 128
MAX_SPLITS = 8
MAX_KEY_SPLITS = 16


class MatmulShape(NamedTuple):
    """Up to three matrices that take one input. If `gated`, they are an MLP's gate and up."""

    outputs: tuple[int, ...]
    inputs: int
    gated: bool = False
    weight_bytes: int = 2

    @property
    def name(self) -> str:
        kind = f"{8 * self.weight_bytes}-bit{' gated' * self.gated}"
        return f"{'+'.join(map(str, self.outputs))} x {self.inputs}, {kind}"

    def out_tiles(self, out_tile: int) -> int:
        return sum(cdiv(count, out_tile) for count in (self.outputs[:1] if self.gated else self.outputs))


class Tiles(NamedTuple):
    """The same for every number of tokens, except that fewer stages may fit."""

    out_tile: int
    in_tile: int
    splits: int
    stages: int

    def share(self, inputs: int) -> int:
        """The inputs that one split sums over."""
        return cdiv(cdiv(inputs, self.in_tile), self.splits) * self.in_tile


def choose_tiles(shape: MatmulShape, device: torch.device, table: Path = TABLE) -> Tiles:
    tuned = _read_table(table).get(device_name(device), {}).get(shape.name)
    return default_tiles(shape, device) if tuned is None else Tiles(**tuned)


def default_tiles(shape: MatmulShape, device: torch.device) -> Tiles:
    """As many splits as run at once: a second wave of programs would leave the memory half idle."""
    is_roomy = configs.shared_memory(device) >= configs.SM_90_SHARED_MEMORY
    # wgmma multiplies 64 rows. A stage holds 16 KiB of weights, or half of that on the smaller cards.
    out_tile, in_tile = 64, max(64, (256 if is_roomy else 128) // shape.weight_bytes // (1 + shape.gated))
    in_tile = min(in_tile, 128, configs.padded_width(shape.inputs))
    resident = configs.PROGRAMS_PER_MULTIPROCESSOR * configs.multiprocessors(device)
    most = min(MAX_SPLITS, resident // shape.out_tiles(out_tile), shape.inputs // (2 * in_tile))
    splits = 1 if shape.gated or most < 1 else 1 << most.bit_length() - 1
    return Tiles(out_tile, in_tile, splits, stages=4)


def token_tile(tokens: int) -> int:
    return min(MAX_TOKENS, configs.padded_width(tokens))


def stages_that_fit(shape: MatmulShape, tiles: Tiles, tokens: int, device: torch.device) -> int:
    """Two programs share a multiprocessor's shared memory, unless there are too few of them."""
    programs = shape.out_tiles(tiles.out_tile) * tiles.splits
    sharing = min(configs.PROGRAMS_PER_MULTIPROCESSOR, cdiv(programs, configs.multiprocessors(device)))
    stage = tiles.in_tile * ((1 + shape.gated) * tiles.out_tile * shape.weight_bytes + 2 * token_tile(tokens))
    return max(2, min(tiles.stages, configs.shared_memory(device) // sharing // stage))


def default_key_splits(kv_heads: int, device: torch.device) -> int:
    """Enough for one row to fill the GPU."""
    return min(MAX_KEY_SPLITS, power_of_two(max(1, configs.multiprocessors(device) // kv_heads)))


def write_table(tuned: Mapping[MatmulShape, Tiles], device: torch.device, table: Path = TABLE) -> None:
    """Add these entries to the table. Decoders that are built from now on use them."""
    entries = json.loads(table.read_text()) if table.exists() else {}
    entries.setdefault(device_name(device), {}).update({shape.name: tiles._asdict() for shape, tiles in tuned.items()})
    table.write_text(json.dumps(entries, indent=2, sort_keys=True) + "\n")
    _read_table.cache_clear()


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"


@functools.cache
def _read_table(table: Path) -> dict[str, dict[str, dict[str, int]]]:
    return json.loads(table.read_text()) if table.exists() else {}
