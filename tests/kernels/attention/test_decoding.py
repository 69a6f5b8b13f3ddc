"""The Triton kernels that split the keys. `test_backends` runs them too, as "triton_no_grad"."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_dlm_kernels import Spans, span_attention
from lit_dlm_kernels.triton_backend import configs
from tests.kernels.attention.layouts import Layout, decoding
from tests.kernels.attention.strategies import layouts, seeded
from tests.kernels.harness import DEVICE, assert_equals_reference, attend, make_inputs

DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE == "cuda" else [])]
CAPACITY = 1024


def in_cache(rows):
    return Layout(rows, CAPACITY)


CASES = {
    "ragged": in_cache(decoding([300, None, 0], 3, causal=True).rows),
    "sliding window": in_cache([[(500 + i, 700 + i, 0, 0) for i in range(8)]]),
    "window and own slots": in_cache([8 * [(70, 200, 1000, 1008)]]),
    "second range first": in_cache([[(900, 901 + i, 10, 140) for i in range(5)]]),
    "one range inside the other": in_cache([[(0, 300, 70, 90)], [(70, 90, 0, 300)]]),
    "both ranges in one tile": in_cache([[(130, 135, 140, 150)]]),
    "second range only": in_cache([[(0, 0, 600, 700), (800, 800, 650, 710)]]),
    "full cache": in_cache([[(0, CAPACITY, 0, 0)]]),
}


def decode(layout, inputs, splits):
    with mock.patch.object(configs, "choose_splits", return_value=splits):
        return attend("triton_no_grad", layout, inputs)


@pytest.mark.slow_if(lambda name, splits: splits != 3 and name != "window and own slots")
@pytest.mark.parametrize("splits", [1, 3, 20], ids=["one split", "three splits", "more splits than tiles"])
@pytest.mark.parametrize("name", CASES)
def test_decoding_equals_the_reference_and_reads_no_key_beyond_the_ranges(with_triton, name, splits):
    layout = CASES[name]
    q, k, v, d_out = inputs = make_inputs(layout, torch.float16)
    unseen = ~layout.mask().any(1)[:, None, :, None]
    poisoned = [q, k.masked_fill(unseen, torch.nan), v.masked_fill(unseen, torch.nan), d_out]
    assert_equals_reference(with_triton(decode, layout, poisoned, splits), layout, inputs)


@pytest.mark.slow_if(lambda queries, dtype: dtype == torch.float32 and queries > 1)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("queries", "heads", "kv_heads", "head_size"),
    [(1, 8, 2, 128), (8, 9, 3, 64), (32, 2, 2, 8), (64, 3, 1, 96), (128, 1, 1, 32)],
)
def test_any_number_of_queries_and_heads_equals_the_reference(with_triton, queries, heads, kv_heads, head_size, dtype):
    layout = decoding([70], queries, causal=True)
    inputs = make_inputs(layout, dtype, heads, kv_heads, head_size)
    assert_equals_reference(with_triton(decode, layout, inputs, 2), layout, inputs)


@pytest.mark.slow_if(lambda dtype: dtype == torch.float32)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("examples", [8, pytest.param(30, marks=pytest.mark.slow)])
def test_decoding_equals_the_reference_on_random_spans(with_triton, examples, dtype):
    @seeded(examples)
    @given(layouts(max_queries=24, max_keys=300), st.integers(1, 6))
    def check(layout, splits):
        inputs = make_inputs(layout, dtype)
        assert_equals_reference(with_triton(decode, layout, inputs, splits), layout, inputs)

    check()


@pytest.mark.parametrize("splits", [1, configs.MAX_SPLITS])
def test_empty_queries_and_rows_give_exact_zeros(with_triton, splits):
    layout = in_cache([[(0, 200, 0, 0), (9, 9, 700, 3)], 2 * [(0, 0, 0, 0)]])
    out = with_triton(decode, layout, make_inputs(layout, heads=1), splits)["out"]
    assert out.any(-1).flatten().tolist() == [True, False, False, False]


def keys_of_each_split(layout, splits):
    """With every score 0, the sum of exponentials of a split is the number of its keys."""
    from lit_dlm_kernels.triton_backend import decode_kernels

    q, *others = make_inputs(layout, torch.float16, heads=1)
    with mock.patch.object(decode_kernels, "merge", mock.MagicMock()) as merge:
        decode(layout, [0 * q, *others], splits)
    return merge.__getitem__.return_value.call_args.args[3].exp2().round().tolist()


@pytest.mark.parametrize("ranges", [(0, 256, 0, 0), (512, 768, 0, 0), (896, 1024, 64, 192)])
def test_the_splits_share_the_keys_in_use_and_not_the_capacity(with_triton, ranges):
    assert with_triton(keys_of_each_split, in_cache([[ranges]]), 4) == [64, 64, 64, 64]


def launches_without_values(layout):
    """The grids of the two kernels. A meta tensor has no values, so any read of one on the host raises."""
    from lit_dlm_kernels.triton_backend import decode_kernels, launch

    kernels = mock.MagicMock()
    with mock.patch.multiple(decode_kernels, decode=kernels, merge=kernels):
        launch.infer(*(x.to("meta") for x in make_inputs(layout, heads=4)[:3]), layout.spans("meta"), 1.0)
    return [call.args[0] for call in kernels.__getitem__.call_args_list]


def test_the_launch_needs_only_shapes(with_triton):
    assert len(with_triton(launches_without_values, CASES["ragged"])) == 2


def decode_after_overwriting(rows, inputs):
    spans = Spans(torch.zeros_like(torch.tensor(rows), device=DEVICE), CAPACITY)
    qkv = [x.to(DEVICE) for x in inputs[:3]]
    span_attention(*qkv, spans, backend="triton")
    spans.ranges.copy_(torch.tensor(rows))
    return {"out": span_attention(*qkv, spans, backend="triton").cpu()}


def test_ranges_overwritten_in_place_are_read_afresh_and_clipped(with_triton):
    layout = in_cache([[(-70, 9, 1000, 2**40)]])
    inputs = make_inputs(layout)
    assert_equals_reference(with_triton(decode_after_overwriting, layout.rows, inputs), layout, inputs)


@pytest.mark.skipif(DEVICE != "cuda", reason="CUDA graphs need a GPU.")
@pytest.mark.parametrize("queries", [1, 8, 64])
def test_a_cuda_graph_replays_on_new_ranges(queries):
    inputs = make_inputs(in_cache(decoding([0, 0], queries, causal=True).rows), torch.bfloat16, 8, 2, 128)
    qkv = [x.cuda() for x in inputs[:3]]
    ranges = torch.zeros(2, queries, 4, dtype=int, device="cuda")
    span_attention(*qkv, Spans(ranges, CAPACITY))  # Checks and compiles the kernels.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = span_attention(*qkv, Spans(ranges, CAPACITY))
    for cached in ([5, 900], [400, None], [None, 0]):
        layout = in_cache(decoding(cached, queries, causal=True).rows)
        ranges.copy_(torch.tensor(layout.rows))
        graph.replay()
        assert_equals_reference({"out": out.cpu()}, layout, inputs)
