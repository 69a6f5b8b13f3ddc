"""What every backend must do. See `harness.attend` for their names."""

import pytest
import torch
from hypothesis import given

from tests.kernels.attention.layouts import LAYOUTS, LONG_DOCUMENT, Layout, decoding, two_streams
from tests.kernels.attention.strategies import layouts, seeded
from tests.kernels.harness import DEVICE, assert_equals_reference, attend, call_here, make_inputs

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
DTYPES = [pytest.param(dtype, id=str(dtype).removeprefix("torch.")) for dtype in (FP32, FP16, BF16)]
# fp32 has smaller tiles, and so takes the interpreter much longer.
slow_in_interpreted_fp32 = pytest.mark.slow_if(lambda run, dtype: run.startswith("triton") and dtype == FP32)


@pytest.fixture(scope="module", params=["torch", "portable", "no_grad", "triton", "triton_no_grad"])
def run(request):
    """(layout, inputs) → results, for each backend in turn."""
    backend = request.param
    call = request.getfixturevalue("with_triton") if backend.startswith("triton") else call_here

    def run(layout, inputs, scale=None):
        if backend.startswith("triton") and DEVICE == "cpu" and inputs[0].dtype == BF16:
            pytest.skip("Triton's interpreter cannot multiply bf16 matrices.")
        return call(attend, backend, layout, inputs, scale)

    return run


@pytest.mark.slow_if(lambda run, name: run == "triton_no_grad" and len(LAYOUTS[name].rows[0]) > 100)
@slow_in_interpreted_fp32
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", LAYOUTS)
def test_real_layouts_equal_the_reference(run, name, dtype):
    inputs = make_inputs(LAYOUTS[name], dtype)
    assert_equals_reference(run(LAYOUTS[name], inputs), LAYOUTS[name], inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("run", ["torch", "portable", pytest.param("triton", marks=pytest.mark.slow)], indirect=True)
def test_a_long_document_equals_the_reference(run, dtype):
    inputs = make_inputs(LONG_DOCUMENT, dtype)
    assert_equals_reference(run(LONG_DOCUMENT, inputs), LONG_DOCUMENT, inputs)


@pytest.mark.parametrize("backend", ["torch", "portable", "no_grad"])
@pytest.mark.parametrize("examples", [20, pytest.param(60, marks=pytest.mark.slow)])
def test_the_pytorch_path_equals_the_reference_on_random_spans(backend, examples):
    @seeded(examples)
    @given(layouts(max_queries=600, max_keys=400))
    def check(layout):
        inputs = make_inputs(layout, torch.float64, head_size=4)
        assert_equals_reference(attend(backend, layout, inputs), layout, inputs)

    check()


@pytest.mark.slow_if(lambda dtype: dtype == FP32)
@pytest.mark.parametrize("dtype", DTYPES if DEVICE == "cuda" else DTYPES[:2])
@pytest.mark.parametrize("examples", [5, pytest.param(15, marks=pytest.mark.slow)])
def test_triton_equals_the_reference_on_random_spans(with_triton, examples, dtype):
    size = 100 if dtype == FP32 else 200  # About three tiles a side.

    @seeded(examples)
    @given(layouts(max_queries=size, max_keys=size))
    def check(layout):
        inputs = make_inputs(layout, dtype)
        assert_equals_reference(with_triton(attend, "triton", layout, inputs), layout, inputs)

    check()


@pytest.mark.slow_if(lambda run, heads: run == "triton" and heads == 9)
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"), [(9, 3, 64), (3, 3, 32), (2, 2, 8), (2, 1, 96), (2, 1, 128)]
)
def test_any_grouping_and_size_of_heads_equals_the_reference(run, heads, kv_heads, head_size, dtype):
    layout = decoding([70, 3], 20, causal=True)
    inputs = make_inputs(layout, dtype, heads, kv_heads, head_size)
    assert_equals_reference(run(layout, inputs), layout, inputs)


@pytest.mark.parametrize("scale", [1, 0.0, -0.3])
def test_a_given_scale_replaces_the_default(run, scale):
    layout = two_streams([(5, 2)], 4)
    inputs = make_inputs(layout)
    assert_equals_reference(run(layout, inputs, scale), layout, inputs, scale)


def in_larger_cache(x):
    batch, heads, length, head_size = x.shape
    return x.new_full((batch + 1, heads, length + 9, head_size), torch.nan)[1:, :, :length].copy_(x)


def by_channel(x):
    return x.mT.contiguous().mT


def one_head_repeated(x):
    return x[:, :1].expand_as(x)


@pytest.mark.slow_if(lambda run, restride: run == "triton" and restride is torch.Tensor.contiguous)
@pytest.mark.parametrize("restride", [torch.Tensor.contiguous, in_larger_cache, by_channel, one_head_repeated])
def test_strides_do_not_matter(run, restride):
    layout = Layout([256 * [(0, 150, 0, 0)]], 150)
    inputs = [restride(x.to(DEVICE)) for x in make_inputs(layout, FP16)]
    assert_equals_reference(run(layout, inputs), layout, inputs)


@slow_in_interpreted_fp32
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("others", [(0, 0, 0, 0), (0, 9, 20, 40)], ids=["alone", "among others"])
def test_a_query_that_sees_nothing_gives_zeros_and_takes_no_part_in_gradients(run, others, dtype):
    layout = Layout([35 * [(7, 7, 30, 2), others]], 40)
    q, k, v, d_out = make_inputs(layout, dtype)
    d_out[:, :, 1::2] = 0
    results = run(layout, [q, k, v, d_out])
    assert not results.pop("out")[:, :, ::2].any()
    assert not any(gradient.any() for gradient in results.values())


@slow_in_interpreted_fp32
@pytest.mark.parametrize("dtype", DTYPES)
def test_garbage_that_no_span_covers_changes_nothing(run, dtype):
    layout = Layout([[(3, 20 + i, 70, 75) for i in range(19)] + [(0, 0, 0, 0)], 20 * [(9, 11, 0, 0)]], 90)
    q, k, v, d_out = make_inputs(layout, dtype)
    unseen = ~layout.mask().any(1)[:, None, :, None]
    garbage = 6e4 if dtype == FP16 else 1e9
    dirty = [torch.where(unseen, garbage * x.sign(), x) for x in (k, v)]
    torch.testing.assert_close(run(layout, [q, *dirty, d_out]), run(layout, [q, k, v, d_out]), atol=0, rtol=0)


@pytest.mark.slow_if(lambda run, layout: run == "triton" and layout.key_length > 256)
@slow_in_interpreted_fp32
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", [two_streams([(9, 3), (4, 2)], 8), decoding([140], 256, causal=True)])
def test_a_key_changes_exactly_the_queries_that_see_it(run, layout, dtype):
    key = layout.key_length * 3 // 4
    q, k, v, d_out = make_inputs(layout, dtype, heads=1)
    before = run(layout, [q, k, v, d_out])["out"]
    k[:, :, key] += 1
    v[:, :, key] += 6e4
    changed = (run(layout, [q, k, v, d_out])["out"] != before).any(-1)
    assert torch.equal(changed[:, 0], layout.mask()[..., key])


def test_scores_in_the_thousands_do_not_overflow(run):
    layout = two_streams([(30, 2)], 8)
    q, k, v, d_out = make_inputs(layout)
    results = run(layout, [1e4 * q, k, v, d_out])
    best = (q @ k.mT).masked_fill(~layout.mask(), -torch.inf).argmax(-1)
    torch.testing.assert_close(results["out"], v[0, 0][best], atol=1e-2, rtol=0)
    assert all(x.isfinite().all() for x in results.values())
