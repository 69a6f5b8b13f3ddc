"""The lists of tiles, and the limits of the Triton path."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lit_dlm_kernels import Spans, span_attention
from lit_dlm_kernels.triton_backend.configs import choose_configs
from lit_dlm_kernels.triton_backend.tile_lists import key_tile_lists, query_tile_lists
from tests.kernels.attention.layouts import decoding, packed, two_streams
from tests.kernels.attention.strategies import layouts, seeded
from tests.kernels.harness import DEVICE, assert_equals_reference, attend, make_inputs
from tests.kernels.offline_compiler import SHARED_MEMORY


@seeded(60)
@given(layouts(max_queries=200, max_keys=200), st.sampled_from([(16, 32), (32, 32), (64, 16)]))
def test_lists_hold_the_full_tiles_and_then_the_edge_tiles_of_the_dense_mask(layout, tile_shape):
    query_tile, key_tile = tile_shape
    mask = layout.mask()
    mask = F.pad(mask, (0, -mask.shape[2] % key_tile, 0, -mask.shape[1] % query_tile))
    pairs = mask.unflatten(2, (-1, key_tile)).unflatten(1, (-1, query_tile)).sum((2, 4))
    area = query_tile * key_tile
    for make_lists, table in ((key_tile_lists, pairs), (query_tile_lists, pairs.mT)):
        lists = make_lists(layout.spans(DEVICE), *tile_shape).flatten(0, 1).tolist()
        for (full, visited, *tiles), counts in zip(lists, table.flatten(0, 1).tolist(), strict=True):
            assert tiles[:full] == [tile for tile, count in enumerate(counts) if count == area]
            assert tiles[full:visited] == [tile for tile, count in enumerate(counts) if 0 < count < area]


@pytest.mark.parametrize("make_lists", [key_tile_lists, query_tile_lists])
def test_lists_are_built_without_reading_a_value_on_the_host(make_lists):
    # A meta tensor has no values, so any read of one raises.
    assert make_lists(packed([100]).spans("meta"), 32, 32).shape == (1, 4, 6)


@pytest.mark.parametrize("layout", [packed([4096]), two_streams([(0, 128)], 32)], ids=["causal", "two streams"])
def test_visited_tiles_hold_at_most_a_quarter_more_pairs_than_are_visible(layout):
    spans = layout.spans()
    visible = sum(end1 - start1 + end2 - start2 for start1, end1, start2, end2 in layout.rows[0])
    tile_shapes = {
        config[:2]
        for element_size in (2, 4)
        for head_size in (32, 64, 128)
        for limit in SHARED_MEMORY.values()
        for config in choose_configs(element_size, head_size, limit)
    }
    for query_tile, key_tile in tile_shapes:
        for make_lists in (key_tile_lists, query_tile_lists):
            visited = make_lists(spans, query_tile, key_tile)[..., 1].sum() * query_tile * key_tile
            assert visible <= visited <= 1.25 * visible


def attend_to_a_far_row(backend, layout, inputs):
    """The rows of the cache are 2³⁰ elements apart. On the CPU, the pages between them are never touched."""
    q, k, v, d_out = inputs
    cache = torch.empty(2**31 + 2**20, dtype=k.dtype, device=DEVICE)
    strides = (2**30, *k.stride()[1:])
    k, v = (cache.as_strided(x.shape, strides, offset).copy_(x) for x, offset in ((k, 0), (v, 2**19)))
    return attend(backend, layout, [q, k, v, d_out])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["triton", "triton_no_grad"])
def test_keys_beyond_two_to_the_31_elements_are_found(with_triton, backend):
    layout = decoding([5, 9, 70], 4, causal=True)
    inputs = make_inputs(layout, torch.float16)
    assert_equals_reference(with_triton(attend_to_a_far_row, backend, layout, inputs), layout, inputs)


@pytest.mark.parametrize(("dtype", "head_size"), [(torch.float64, 16), (torch.float32, 129)])
def test_triton_refuses_heads_that_it_has_no_kernel_for(dtype, head_size):
    x = torch.zeros(1, 1, 1, head_size, dtype=dtype)
    with pytest.raises(ValueError, match="bf16, fp16 or fp32 heads of size up to 128"):
        span_attention(x, x, x, Spans(torch.tensor([[[0, 1, 0, 0]]]), 1), backend="triton")


def test_compiled_triton_refuses_cpu_tensors(with_compiler):
    layout = packed([3])
    with pytest.raises(ValueError, match="needs CUDA tensors"):
        with_compiler(span_attention, *make_inputs(layout)[:3], layout.spans(), backend="triton")
