"""The trial run that decides whether "auto" trusts Triton, mostly with stand-ins for the kernels."""

import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lit_dlm_kernels import self_check, span_attention
from lit_dlm_kernels.reference import reference_attention
from lit_dlm_kernels.self_check import triton_passes_check
from tests.kernels.attention.layouts import packed
from tests.kernels.harness import DEVICE, make_inputs

CPU = torch.device("cpu")


@pytest.fixture
def kernels():
    """A stand-in for the Triton path. It is right until a test gives it a `side_effect`."""
    triton_passes_check.cache_clear()
    stand_in = mock.Mock(wraps=reference_attention)
    with (
        mock.patch.object(self_check, "triton_attention", stand_in),
        mock.patch("lit_dlm_kernels.attention.triton_attention", stand_in),
    ):
        yield stand_in
    triton_passes_check.cache_clear()


class OnCuda(torch.Tensor):
    is_cuda = True


def attend_as_on_cuda(backend="auto", **sizes):
    layout = packed([5])
    q, k, v, _ = make_inputs(layout, **sizes)
    out = span_attention(q.as_subclass(OnCuda), k, v, layout.spans(), backend=backend)
    torch.testing.assert_close(torch.Tensor(out), span_attention(q, k, v, layout.spans(), backend="reference"))


def test_auto_uses_kernels_that_pass_and_checks_once_for_each_dtype_and_head_size(kernels):
    def calls(**sizes):
        kernels.reset_mock()
        attend_as_on_cuda(**sizes)
        return kernels.call_count

    assert calls() > 1
    assert calls() == 1
    assert calls(head_size=32) > 1
    assert calls(dtype=torch.bfloat16) > 1
    assert calls(head_size=256) == calls(backend="torch") == 0


def crashes(*_):
    raise RuntimeError("ptxas is missing")


def gives_nan(*args):
    return reference_attention(*args) * torch.nan


def rounds_like_tf32(q, *args):
    return reference_attention(q.half().float(), *args)


def decodes_wrongly(q, *args):
    return reference_attention(q if q.requires_grad else 2 * q, *args)


def doubles_dk(q, k, *args):
    return reference_attention(q, 2 * k - k.detach(), *args)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (crashes, "ptxas is missing"),
        (gives_nan, "output is off by nan"),
        (rounds_like_tf32, "output is off"),
        (doubles_dk, "dk is off"),
        (decodes_wrongly, "decoding output is off"),
    ],
)
def test_auto_warns_once_with_the_cause_and_falls_back_when_the_kernels_fail(kernels, fault, cause):
    kernels.side_effect = fault
    with pytest.warns(RuntimeWarning, match=cause):
        attend_as_on_cuda()
    with warnings.catch_warnings(action="error"):
        attend_as_on_cuda()


@pytest.mark.parametrize(
    "mode",
    [
        nullcontext,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
    ids=["plain", "no_grad", "inference_mode", "autocast", "default device"],
)
def test_the_check_passes_in_any_mode_and_draws_no_global_random_numbers(kernels, mode):
    state = torch.get_rng_state()
    with mode():
        assert triton_passes_check(CPU, torch.float32, 16)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_check_does_not_upset_activation_checkpointing(kernels):
    def layer(x):
        assert triton_passes_check(CPU, torch.float32, 16)
        return x * x

    x = torch.tensor(3.0, requires_grad=True)
    checkpoint(layer, x, use_reentrant=False).backward()
    assert x.grad == 6


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str)
def test_the_real_kernels_pass_the_check(with_triton, dtype):
    assert with_triton(triton_passes_check, torch.device(DEVICE), dtype, 64)
