import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lit_dlm_kernels import Spans, span_attention
from tests.kernels.attention.layouts import LONG_DOCUMENT
from tests.kernels.harness import DEVICE, make_inputs


@pytest.mark.parametrize(
    ("ranges", "key_length", "message"),
    [
        (torch.zeros(3, 4, dtype=int), 5, "shape"),
        (torch.zeros(1, 3, 2, dtype=int), 5, "shape"),
        (torch.zeros(1, 3, 4), 5, "integers"),
        (torch.zeros(1, 3, 4, dtype=bool), 5, "integers"),
        (torch.zeros(1, 3, 4, dtype=int), -1, "negative"),
    ],
)
def test_malformed_spans_are_refused(ranges, key_length, message):
    with pytest.raises(ValueError, match=message):
        Spans(ranges, key_length)


def both(*shape, **options):
    return {name: torch.zeros(shape, **options) for name in "kv"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backend": "flash"}, "Unknown attention backend 'flash'"),
        ({"q": torch.zeros(4, 3, 8)}, "q must be"),
        ({"v": torch.zeros(1, 2, 5, 16)}, "k and v both"),
        (both(2, 2, 5, 8), "batch size or head size"),
        (both(1, 2, 5, 16), "batch size or head size"),
        (both(1, 3, 5, 8), "4 query heads are not a multiple of the 3"),
        (both(1, 2, 6, 8), r"\(1, 3, 5\), but the tensors have \(1, 3, 6\)"),
        ({"q": torch.zeros(1, 4, 2, 8)}, r"\(1, 3, 5\), but the tensors have \(1, 2, 5\)"),
        (both(1, 2, 5, 8, dtype=torch.bfloat16), "one floating-point dtype"),
        (both(1, 2, 5, 8, device="meta"), "one device"),
    ],
)
def test_mismatched_arguments_are_refused_with_the_cause(change, message):
    valid = {
        "q": torch.zeros(1, 4, 3, 8),
        **both(1, 2, 5, 8),
        "spans": Spans(torch.zeros(1, 3, 4, dtype=int), 5),
    }
    with pytest.raises(ValueError, match=message):
        span_attention(**valid | change)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 5), (1, 0, 5), (1, 3, 0)])
def test_no_rows_queries_or_keys_give_zeros(batch, queries, keys):
    q = torch.ones(batch, 4, queries, 8, requires_grad=True)
    out = span_attention(q, **both(batch, 2, keys, 8), spans=Spans(torch.ones(batch, queries, 4, dtype=int), keys))
    out.sum().backward()
    assert torch.equal(out, torch.zeros_like(q))
    assert not q.grad.any()


@pytest.fixture
def problem():
    """q, k, v, spans and the gradients of the summed output, according to the reference."""
    layout = LONG_DOCUMENT
    qkv = [x.to(DEVICE).requires_grad_() for x in make_inputs(layout)[:3]]
    spans = layout.spans(DEVICE)
    return qkv, spans, torch.autograd.grad(span_attention(*qkv, spans, backend="reference").sum(), qkv)


def assert_gradients(out, qkv, expected):
    torch.testing.assert_close(torch.autograd.grad(out.sum(), qkv), expected, atol=1e-4, rtol=1e-4)


def test_autocast_does_not_lower_the_precision(problem):
    qkv, spans, expected = problem
    with torch.autocast(DEVICE):
        assert_gradients(span_attention(*qkv, spans), qkv, expected)


def test_activation_checkpointing_gives_the_same_gradients(problem):
    qkv, spans, expected = problem
    assert_gradients(checkpoint(span_attention, *qkv, spans, use_reentrant=False), qkv, expected)


def test_spans_first_used_for_inference_and_another_dtype_still_train(problem):
    qkv, spans, expected = problem
    with torch.inference_mode():
        span_attention(*qkv, spans)
        span_attention(*(x.double() for x in qkv), spans)
    assert_gradients(span_attention(*qkv, spans), qkv, expected)


WITHOUT_TRITON = """
import sys
sys.modules.update(triton=None, lit_dlm=None, datasets=None, jsonargparse=None)  # These imports now fail.
import torch
from lit_dlm_kernels import Spans, span_attention
x, spans = torch.ones(1, 1, 1, 4, requires_grad=True), Spans(torch.tensor([[[0, 1, 0, 0]]]), 1)
span_attention(x, x, x, spans).sum().backward()
print(x.grad.sum().item())
span_attention(x, x, x, spans, backend="triton")
"""


@pytest.mark.slow
def test_without_triton_auto_works_and_asking_for_triton_says_what_is_missing():
    process = subprocess.run([sys.executable, "-c", WITHOUT_TRITON], capture_output=True, text=True)
    assert process.stdout == "4.0\n"
    assert process.stderr.splitlines()[-1].startswith("ImportError: The Triton backend needs the triton package")
