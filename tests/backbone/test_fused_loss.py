"""A fused loss against the same formula on whole logits."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from lit_dlm.backbone import losses
from lit_dlm.backbone.scaling.fused_loss import Product, fused_loss
from tests.kernels.harness import DEVICE

N, V, H = 10, 24, 8


@pytest.fixture(autouse=True)
def in_chunks_of_three(monkeypatch):
    monkeypatch.setattr(losses, "logits_per_chunk", lambda _: 3 * V)


def leaves(*shapes):
    return [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.float(), targets, reduction="none")


def two_terms(logits, targets, scale, table):
    return torch.stack([cross_entropy(logits, targets), (logits.softmax(-1) @ table).square().sum(-1) * scale], dim=-1)


@pytest.mark.parametrize("rows", [0, 2, N])
@pytest.mark.parametrize("through", ["total", "terms", "both"])
def test_every_tensor_gets_the_gradient_of_the_formula(through, rows):
    tensors = leaves((rows, H), (V, H), (V,), (rows, 3), (V, 3), (rows,), (V, 2), (rows, 2))
    x, weight, bias, other_x, other_weight, scale, table, weights = tensors
    targets, direction = torch.randint(V, (rows,), device=DEVICE), torch.randn(rows, 2, device=DEVICE)
    products = [Product(x, weight, bias), Product(other_x, other_weight)]
    found = fused_loss(products, two_terms, targets, scale, weights=weights, shared=[table])
    terms = two_terms(x @ weight.T + bias + other_x @ other_weight.T, targets, scale, table)
    expected = (weights * terms).sum(), terms
    assert_close(tuple(found), expected, atol=1e-4, rtol=1e-4)

    def gradients(total, terms):
        parts = {"total": 0.7 * total, "terms": (direction * terms).sum()}
        return torch.autograd.grad(parts.get(through, sum(parts.values())), tensors, materialize_grads=True)

    assert_close(gradients(*found), gradients(*expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("trains", "matmuls"), [(True, 3), (False, 2)])
def test_the_logits_are_made_once_a_chunk_at_a_time_and_not_kept(trains, matmuls):
    (x, weight), chunks = leaves((N, H), (V, H)), []

    def terms_of(logits, targets):
        chunks.append(len(logits))
        return cross_entropy(logits, targets)

    with FlopCounterMode(display=False) as counter:
        product, targets = Product(x, weight.requires_grad_(trains)), torch.randint(V, (N,), device=DEVICE)
        total = fused_loss([product], terms_of, targets, weights=1.0).total
        kept = [tensor.shape for tensor in total.grad_fn.saved_tensors if tensor is not None]
        total.backward()
    assert chunks == [3, 3, 3, 1]
    assert counter.get_total_flops() == matmuls * 2 * N * V * H
    assert not any(shape[-1] == V for shape in kept)


def test_a_group_of_rows_stays_in_one_chunk():
    chunks = []
    product = Product(*leaves((N, H), (V, H)))
    fused_loss([product], lambda logits: chunks.append(len(logits)) or logits[:, 0], weights=1.0, group=2)
    assert chunks == [2] * 5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_the_operands_are_rounded_and_small_weights_do_not_underflow(dtype):
    (x, weight), targets = leaves((N, H), (V, H)), torch.randint(V, (N,), device=DEVICE)
    with torch.autocast(DEVICE, dtype):
        total, terms = fused_loss([Product(x, weight)], cross_entropy, targets, weights=1e-9, in_fp32=True)
    rounded = [tensor.detach().to(dtype).double().requires_grad_() for tensor in (x, weight)]
    expected = F.cross_entropy(rounded[0] @ rounded[1].T, targets, reduction="none")
    assert_close(terms.double(), expected, atol=1e-5, rtol=1e-5)  # so the sums were not rounded
    found = torch.autograd.grad(total * 1e9, [x, weight])
    assert_close([g.double() for g in found], list(torch.autograd.grad(expected.sum(), rounded)), atol=0.05, rtol=0.02)
