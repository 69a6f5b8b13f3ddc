"""The rules for tiles, and the search that overrides them."""

import json
import math
from unittest import mock

import pytest
import torch

from lit_dlm_kernels.decoder import Options
from lit_dlm_kernels.decoder.tiles import MatmulShape, Tiles, choose_tiles, default_tiles, write_table
from lit_dlm_kernels.triton_backend import configs
from tests.kernels.harness import DEVICE

CPU = torch.device("cpu")
SMALL = {"hidden_size": 128, "intermediate_size": 64, "vocab_size": 70, "head_dim": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    "shape",
    [
        MatmulShape((4096, 1024, 1024), 4096),
        MatmulShape((4096,), 4096),
        MatmulShape((12288, 12288), 4096, gated=True),
        MatmulShape((4096,), 12288),
    ],
)
def test_the_matmuls_of_qwen3_8b_fill_an_h100_in_one_wave(shape):
    with mock.patch.object(configs, "multiprocessors", return_value=132):
        tiles = default_tiles(shape, CPU)
    assert 132 <= shape.out_tiles(tiles.out_tile) * tiles.splits <= 2 * 132


def test_the_table_keeps_other_gpus_and_overrides_the_rules_for_its_shapes_alone(tmp_path):
    table, shape, tiles = tmp_path / "tiles.json", MatmulShape((64,), 512), Tiles(32, 64, 8, 3)
    table.write_text('{"another GPU": {}}')
    assert choose_tiles(shape, CPU, table) != tiles
    write_table({shape: tiles}, CPU, table)
    assert choose_tiles(shape, CPU, table) == tiles
    assert choose_tiles(shape._replace(weight_bytes=1), CPU, table) != tiles
    assert "another GPU" in json.loads(table.read_text())


def search_a_known_cost():
    from triton.runtime.errors import OutOfResources

    from benchmarks.tuning import search

    def cost(tiles):
        if tiles.in_tile == 256:
            raise OutOfResources(2, 1, "shared memory")
        return 1000 / tiles.splits / tiles.in_tile / tiles.stages + abs(tiles.out_tile - 32)

    shape, start = MatmulShape((4096,), 4096), Tiles(64, 64, 1, 4)
    return [search(shape, start, cost, lambda tiles: tiles.stages < 6, deadline).tiles for deadline in (math.inf, 0)]


@pytest.mark.slow
def test_the_search_finds_the_best_tiles_that_fit_and_are_sound_unless_time_is_up(with_triton):
    assert with_triton(search_a_known_cost) == [Tiles(32, 128, 8, 5), Tiles(64, 64, 1, 4)]


def tune_and_build(table):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    from benchmarks.tuning import Trial, tune
    from lit_dlm.backbone.decoders.gpu_layers import TritonDecoder

    device = torch.device(DEVICE)
    tuned = tune(SMALL, device, seconds=3, table=table)
    transformer = Qwen3ForCausalLM(Qwen3Config(**SMALL, num_hidden_layers=1)).to(device, torch.float16)
    decoder = TritonDecoder(transformer, options=Options(tile_table=table))
    (layer,) = decoder.layers
    used = [part.matrices for part in (layer.qkv, layer.out, layer.gate_up, layer.down, decoder.head)]
    assert {matrices.shape.name: matrices.tiles for matrices in used} == {name: x.tiles for name, x in tuned.items()}
    assert all(0 < x.microseconds <= x.default_microseconds for x in tuned.values())
    assert Trial(layer.gate_up.matrices.shape._replace(weight_bytes=1), 1, device).is_sound(Tiles(128, 64, 1, 3))


@pytest.mark.slow
def test_a_decoder_uses_the_tiles_that_tuning_wrote(with_triton, tmp_path):
    with_triton(tune_and_build, tmp_path / "tiles.json")
