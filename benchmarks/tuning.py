"""Find the fastest tiles for the Triton decoder's matmuls on this GPU, and write them to its table."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, Qwen3Config

from benchmarks.measuring import take_turns
from lit_dlm_kernels.decoder import Options
from lit_dlm_kernels.decoder.tiles import MAX_TOKENS, TABLE, MatmulShape, Tiles, default_tiles, write_table
from lit_dlm_kernels.sizes import cdiv

CHOICES = {"splits": (1, 2, 4, 8), "in_tile": (64, 128, 256), "out_tile": (32, 64, 128), "stages": (3, 4, 5, 6)}
LEAST_GAIN = 0.01  # Less may be noise.
# Eight times an H100's L2, so that every weight comes from memory as it does in a model.
STREAMED_BYTES = 400 * 2**20
MAX_COPIES = 512


class Tuned(NamedTuple):
    tiles: Tiles
    microseconds: float
    default_microseconds: float  # with the tiles that the rules give


def tune(
    shape_config: PreTrainedConfig | Mapping[str, Any],
    device: torch.device,
    *,
    tokens: int = 32,
    int8: bool = False,
    seconds: float = 180,
    table: Path = TABLE,
) -> dict[str, Tuned]:
    """Tune a model's five matmuls for passes of `tokens`, and return what was written, by the name of the shape.

    `shape_config` is a config, or the arguments of Qwen3's. No candidate is started after `seconds`.
    """
    config = Qwen3Config(**shape_config) if isinstance(shape_config, Mapping) else shape_config
    shapes, end, results = matmul_shapes(config, int8), time.monotonic() + seconds, {}
    with torch.inference_mode(), torch.cuda.device(device if device.type == "cuda" else -1):
        for done, shape in enumerate(shapes):
            deadline = time.monotonic() + (end - time.monotonic()) / (len(shapes) - done)
            trial = Trial(shape, tokens, device)
            results[shape.name] = search(shape, default_tiles(shape, device), trial.time, trial.is_sound, deadline)
            write_table({shape: results[shape.name].tiles}, device, table)
    return results


def matmul_shapes(config: PreTrainedConfig, int8: bool) -> list[MatmulShape]:
    hidden, inner, weight_bytes = config.hidden_size, config.intermediate_size, 1 if int8 else 2
    head_size = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    queries, keys = config.num_attention_heads * head_size, config.num_key_value_heads * head_size
    shapes = [
        MatmulShape((queries, keys, keys), hidden, False, weight_bytes),
        MatmulShape((hidden,), queries, False, weight_bytes),
        MatmulShape((inner, inner), hidden, True, weight_bytes),
        MatmulShape((hidden,), inner, False, weight_bytes),
        MatmulShape((config.vocab_size,), hidden, False, weight_bytes),
    ]
    return list(dict.fromkeys(shapes))


def search(
    shape: MatmulShape,
    start: Tiles,
    time_of: Callable[[Tiles], float],
    is_sound: Callable[[Tiles], bool],
    deadline: float,
) -> Tuned:
    """Change one setting at a time for as long as that helps. Every candidate costs a compilation."""
    from triton.runtime.errors import OutOfResources

    first, tried = time_of(start), {start}
    best = Tuned(start, first, first)
    while time.monotonic() < deadline:
        tiles = next((tiles for tiles in _neighbours(shape, best.tiles) if tiles not in tried), None)
        if tiles is None:
            break
        tried.add(tiles)
        try:
            microseconds = time_of(tiles)
            if microseconds < (1 - LEAST_GAIN) * best.microseconds and is_sound(tiles):
                best = Tuned(tiles, microseconds, first)
        except OutOfResources:
            continue
    return best


def _neighbours(shape: MatmulShape, tiles: Tiles) -> Iterator[Tiles]:
    for setting, values in CHOICES.items():
        for value in values:
            other = tiles._replace(**{setting: value})
            if other.splits <= (1 if shape.gated else cdiv(shape.inputs, other.in_tile)):
                yield other


class Trial:
    """Random weights of one shape, in enough copies to overflow L2."""

    def __init__(self, shape: MatmulShape, tokens: int, device: torch.device) -> None:
        from lit_dlm_kernels.decoder.projection import Projection

        # The interpreter has no cache to overflow, and cannot multiply bf16.
        dtype, streamed = (torch.bfloat16, STREAMED_BYTES) if device.type == "cuda" else (torch.float16, 1)
        generator = torch.Generator(device).manual_seed(0)

        def randn(rows: int) -> Tensor:
            return torch.randn(rows, shape.inputs, generator=generator, device=device, dtype=dtype)

        def projection() -> Projection:
            weights = [randn(count).mul_(shape.inputs**-0.5) for count in shape.outputs]
            return Projection(weights, Options(), gated=shape.gated, int8=shape.weight_bytes == 1)

        copies = min(MAX_COPIES, cdiv(streamed, sum(shape.outputs) * shape.inputs * shape.weight_bytes))
        self.shape, self.tokens, self.x = shape, tokens, randn(max(tokens, MAX_TOKENS))
        self.projections = [projection() for _ in range(copies)]

    def time(self, tiles: Tiles) -> float:
        """Microseconds for one matmul and the kernel that adds up its parts."""

        def work() -> None:
            for index in range(len(self.projections)):
                self._multiply(index, tiles, self.tokens)

        if not self.x.is_cuda:
            return 1000 * take_turns(1, {"eager": work}, warm_up=0)["eager"][0]
        work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()

        def replay() -> None:
            for _ in range(20):
                graph.replay()

        return 1000 * statistics.median(take_turns(7, {"graph": replay})["graph"]) / 20 / len(self.projections)

    def is_sound(self, tiles: Tiles) -> bool:
        """Whether the widest pass is right, and on a GPU has the same bits as the narrowest."""
        wide, narrow = (self._multiply(0, tiles, tokens) for tokens in (MAX_TOKENS, 1))
        weights = map(self.projections[0].weight, range(len(self.shape.outputs)))
        outputs = [F.linear(self.x[:MAX_TOKENS], weight).float() for weight in weights]
        expected = F.silu(outputs[0]) * outputs[1] if self.shape.gated else torch.cat(outputs, dim=1)
        is_right = bool((wide - expected).norm() <= 0.02 * expected.norm())
        return is_right and (not wide.is_cuda or torch.equal(wide[:1], narrow))

    def _multiply(self, index: int, tiles: Tiles, tokens: int) -> Tensor:
        from lit_dlm_kernels.decoder.parts import add_parts

        projection = self.projections[index]
        projection.matrices = replace(projection.matrices, tiles=tiles)
        parts = projection.parts(self.x[:tokens], "triton")
        return parts[0] if self.shape.gated else add_parts(parts, torch.float32, projection.options)
