"""The decoder's kernels against dense formulas in fp64. They run on a GPU if there is one, else in the interpreter."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lit_dlm_kernels.decoder import Options
from tests.kernels.harness import DEVICE, TOLERANCES

# The interpreter cannot multiply bf16.
DTYPES = [torch.bfloat16, torch.float16] if DEVICE == "cuda" else [torch.float16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@contextmanager
def exact_dots():
    """The interpreter's `tl.dot` sums in fp64. NumPy's fp32 sums, unlike a GPU's, depend on the size of the tile."""
    matmul = np.matmul
    with mock.patch.object(np, "matmul", lambda a, b, dtype: matmul(a.astype(float), b.astype(float)).astype(dtype)):
        yield


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (scale * torch.randn(*shape)).to(DEVICE, dtype)


def assert_near(actual, expected, dtype):
    assert_close(actual.double(), expected.double(), atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def rounded_to_255_levels(weight):
    step = weight.float().abs().amax(1, keepdim=True) / 127
    return (weight.float() / step).round() * step


def check_projection(dtype, outputs, inputs, tokens, gated=False, int8=False, bias=False, rank=0):
    from lit_dlm_kernels.decoder.projection import Adapters, Projection

    torch.manual_seed(0)
    x = randn(tokens, inputs, dtype=dtype)
    weights = [randn(count, inputs, dtype=dtype, scale=inputs**-0.5) for count in outputs]
    whole = torch.cat([rounded_to_255_levels(weight) if int8 else weight for weight in weights]).double()
    bias, adapters = randn(sum(outputs), dtype=dtype) if bias else None, None
    if rank:
        downs = [randn(rank, inputs, dtype=dtype, scale=inputs**-0.5) for _ in outputs]
        ups = [randn(count, rank, dtype=dtype, scale=0.1) for count in outputs]
        adapters = Adapters(downs, ups, 1.5)
        whole += 1.5 * torch.cat([up.double() @ down.double() for down, up in zip(downs, ups, strict=True)])
    expected = F.linear(x.double(), whole, None if bias is None else bias.double())
    if gated:
        expected = F.silu(expected[:, : outputs[0]]) * expected[:, outputs[0] :]
    projection = Projection(weights, Options(), bias=bias, adapters=adapters, gated=gated, int8=int8)
    for matmuls in ("triton", "cublas", "cublas_blocks"):
        assert_near(projection(x, matmuls, dtype), expected, dtype)


PROJECTIONS = {
    "three weights in uneven splits": {"outputs": (72, 24, 24), "inputs": 576, "tokens": 5, "bias": True},
    "odd sizes, three tiles of tokens": {"outputs": (67,), "inputs": 45, "tokens": 260},
    "gated": {"outputs": (100, 100), "inputs": 128, "tokens": 17, "gated": True, "bias": True},
    "gated int8": {"outputs": (100, 100), "inputs": 72, "tokens": 1, "gated": True, "int8": True},
    "int8, adapters": {"outputs": (72, 24, 40), "inputs": 512, "tokens": 3, "int8": True, "bias": True, "rank": 3},
    "gated, adapters": {"outputs": (48, 48), "inputs": 32, "tokens": 33, "gated": True, "rank": 16},
}


@each_dtype
@pytest.mark.parametrize("case", PROJECTIONS.values(), ids=PROJECTIONS)
def test_a_projection_equals_the_dense_formula_whoever_multiplies(with_triton, dtype, case):
    with_triton(check_projection, dtype, **case)


@exact_dots()
def check_matmul_bits(dtype, int8):
    from lit_dlm_kernels.decoder.projection import Projection

    torch.manual_seed(0)
    x, weight = randn(130, 1024, dtype=dtype), randn(70, 1024, dtype=dtype)
    projection = Projection([weight], Options(), int8=int8)
    assert projection.matrices.splits > 1
    together = projection(x, "triton", torch.float32)
    for tokens in (1, 20, 40):
        assert torch.equal(projection(x[-tokens:], "triton", torch.float32), together[-tokens:])


@pytest.mark.slow_if(lambda int8: int8)
@each_dtype
@pytest.mark.parametrize("int8", [False, True])
def test_a_matmul_gives_the_same_bits_in_every_tile_of_tokens(with_triton, dtype, int8):
    with_triton(check_matmul_bits, dtype, int8)


def dense_attention(q, keys, values, pages, visible):
    places = (pages[:, None] * 64 + torch.arange(64, device=DEVICE)).flatten()[: visible.shape[1]]
    k, v = (x[:, places].double().repeat_interleave(q.shape[1] // len(x), 0) for x in (keys, values))
    scores = (0.2 * q.double().transpose(0, 1) @ k.mT).masked_fill(~visible.to(DEVICE), -torch.inf)
    return (scores.softmax(-1).nan_to_num() @ v).transpose(0, 1)


def check_tree(dtype, splits, head_size):
    """An empty row, a tree of 64 nodes after 150 keys, a row with a window, a gap and a blind query, and padding."""
    from lit_dlm_kernels.decoder.attention import PagedAttention, Rows

    torch.manual_seed(0)
    ancestors = torch.eye(64, dtype=torch.bool)
    for node in range(1, 64):
        ancestors[node] |= ancestors[torch.randint(node, ())]
    bits = torch.cat([(ancestors.long() << torch.arange(64)).sum(1), torch.full((5,), -1)])
    others = [(130, 140, 250, 330), (200, 201, 0, 0), (9, 9, 0, 0)]
    ranges = torch.tensor(64 * [(0, 150, 150, 214)] + others + 2 * [(0, 0, 0, 0)])
    table, starts = torch.randperm(18).view(3, 6).to(DEVICE), torch.tensor([0, 0, 64, 67], device=DEVICE)
    q = randn(69, 3, head_size, dtype=dtype)
    keys, values = (randn(1, 18 * 64, head_size, dtype=dtype) for _ in "kv")

    attention = PagedAttention(Rows(table, starts, 70, 64), q, splits, Options())
    out = attention(q, keys, values, ranges.to(DEVICE), 0.2, bits.to(DEVICE))

    in_tree = torch.cat([torch.ones(64, 150, dtype=torch.bool), ancestors], dim=1)
    in_ranges = torch.tensor([[a <= key < b or c <= key < d for key in range(330)] for a, b, c, d in others])
    assert_near(out[:64], dense_attention(q[:64], keys, values, table[1], in_tree), dtype)
    assert_near(out[64:67], dense_attention(q[64:67], keys, values, table[2], in_ranges), dtype)
    assert not out[66:].any()


@each_dtype
@pytest.mark.parametrize(("splits", "head_size"), [(1, 96), (4, 24)])
def test_a_tree_and_two_ranges_on_shuffled_pages_equal_a_dense_mask(with_triton, dtype, splits, head_size):
    with_triton(check_tree, dtype, splits, head_size)


def check_most_likely():
    from lit_dlm_kernels.decoder.argmax import most_likely

    torch.manual_seed(0)
    logits, banned = randn(5, 40_001, scale=3), 17_000
    logits[0, [20_000, 20_007, 39_000]] = 30
    logits[1, banned], logits[1, 40_000] = 50, 20
    logits[2, :35_000], logits[2, 36_000] = -torch.inf, 20
    logits[3] = 0
    logits[4] = torch.nan
    tokens, confidences = most_likely(logits, banned, Options())
    assert tokens[:4].tolist() == [20_000, 40_000, 36_000, 0]
    assert 0 <= tokens[4] <= 40_000
    logits[:, banned] = -torch.inf
    assert_close(confidences[:4], logits[:4].double().softmax(-1).amax(-1).float())
    assert [len(x) for x in most_likely(logits[:0], banned, Options())] == [0, 0]


def test_most_likely_gives_the_first_argmax_that_is_not_banned_and_its_probability(with_triton):
    with_triton(check_most_likely)


@pytest.mark.parametrize("setting", [{"prefetch": 3}, {"key_splits": 0}, {"key_splits": 6}])
def test_options_refuse_what_no_kernel_can_be_built_for(setting):
    with pytest.raises(ValueError, match="power of two"):
        Options(**setting)
