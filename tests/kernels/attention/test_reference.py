import math

import pytest
import torch
import torch.nn.functional as F

from lit_dlm_kernels import span_attention
from tests.kernels.attention.layouts import Layout, packed
from tests.kernels.harness import make_inputs

# Disjoint, out of order, overlapping, nested, reversed, empty and out of bounds.
ODD = Layout([[(0, 2, 4, 6), (5, 7, 0, 1), (1, 4, 3, 6), (0, 7, 2, 3), (5, 2, 3, 4), (3, 3, 6, 1), (-2, 1, 6, 99)]], 7)
SEEN = [[0, 1, 4, 5], [0, 5, 6], [1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5, 6], [3], [], [0, 6]]


@pytest.mark.parametrize(("scale", "factor"), [(None, 0.5), (1.7, 1.7)])
def test_the_reference_is_a_softmax_average_over_the_union_of_the_ranges(scale, factor):
    q, k, v, _ = make_inputs(ODD, torch.float64, heads=4, kv_heads=2, head_size=4)
    expected = torch.zeros_like(q)
    for head, kv_head in enumerate([0, 0, 1, 1]):
        for i, seen in enumerate(SEEN):
            weights = {j: math.exp(factor * q[0, head, i] @ k[0, kv_head, j]) for j in seen}
            for j, weight in weights.items():
                expected[0, head, i] += weight / sum(weights.values()) * v[0, kv_head, j]
    torch.testing.assert_close(span_attention(q, k, v, ODD.spans(), scale, "reference"), expected)


def test_the_gradients_of_the_reference_equal_finite_differences():
    qkv = [x.requires_grad_() for x in make_inputs(ODD, torch.float64, head_size=3)[:3]]
    assert torch.autograd.gradcheck(lambda *qkv: span_attention(*qkv, ODD.spans(), backend="reference"), qkv)


def test_the_reference_on_causal_spans_equals_causal_sdpa():
    layout = packed([20])
    q, k, v, _ = make_inputs(layout, heads=6, kv_heads=2)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(span_attention(q, k, v, layout.spans(), backend="reference"), expected)
