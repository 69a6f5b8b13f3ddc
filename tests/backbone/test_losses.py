import pytest
import torch
from torch.testing import assert_close

from lit_dlm.backbone import losses

V = 11


def dense_cross_entropy(p, q, targets):
    return -q[torch.arange(len(targets)), targets].log()


CASES = {
    "cross-entropy": (
        lambda head, teacher, hidden, targets: losses.cross_entropy(head, hidden, targets, vocab_size=V),
        dense_cross_entropy,
    ),
    "KL": (
        lambda head, teacher, hidden, _: losses.kl_divergence(head, teacher, head, hidden, vocab_size=V),
        lambda p, q, _: (p * (p / q).log()).sum(-1),
    ),
}


@pytest.mark.parametrize(("chunked", "formula"), CASES.values(), ids=CASES)
def test_a_chunked_loss_equals_its_formula_and_keeps_no_logits(chunked, formula, monkeypatch):
    monkeypatch.setattr(losses, "LOGITS_PER_CHUNK", 3 * V)
    head, teacher, targets = torch.nn.Linear(4, V), torch.randn(10, 4), torch.randint(V, (10,))
    hidden, weights = torch.randn(10, 4, requires_grad=True), torch.rand(10)
    rows, kept = [], []
    head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda t: t):
        ours = chunked(head, teacher, hidden, targets)
    assert max(rows) == 3
    assert not any(shape[-1:] == (V,) for shape in kept)
    expected = formula(head(teacher).softmax(-1).detach(), head(hidden).softmax(-1), targets)
    assert_close(ours, expected)
    inputs = [hidden, *head.parameters()]
    assert_close(torch.autograd.grad(ours @ weights, inputs), torch.autograd.grad(expected @ weights, inputs))


def test_the_size_of_a_chunk_follows_the_device_of_the_rows(monkeypatch):
    monkeypatch.setattr(losses, "logits_per_chunk", {"cpu": 2 * V, "meta": 4 * V}.get)
    sizes = []
    losses.map_chunks(lambda x: sizes.append(len(x)) or x, torch.empty(10, device="meta"), width=V)
    assert sizes == [4, 4, 2]
