"""The losses on logits, in Triton and in torch, against their definitions in float64."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from lit_dlm_kernels.vocabulary import formulas, self_check
from tests.kernels.harness import DEVICE, call_here
from tests.kernels.offline_compiler import SHARED_MEMORY, compiling_for


def load(backend):
    if backend == "torch":
        return formulas
    from lit_dlm_kernels.vocabulary import launch

    return launch


@pytest.fixture(params=["torch", "triton"])
def check(request):
    call = request.getfixturevalue("with_triton") if request.param == "triton" else call_here
    return lambda function, *args: call(function, request.param, *args)


def assert_same(found, expected, inputs, exact_inputs, tolerance):
    """The results, and the gradients of a sum in which each of their numbers has another weight."""
    weights = [torch.randn(x.shape).to(DEVICE) for x in expected]
    assert_close([x.double() for x in found], list(expected), atol=2e-4, rtol=1e-4)
    ours, exact = (
        torch.autograd.grad(sum((x * w).sum() for x, w in zip(results, weights, strict=True)), given)
        for results, given in ((found, inputs), (expected, exact_inputs))
    )
    for gradient, wanted in zip(ours, exact, strict=True):
        assert_close(gradient.double(), wanted, atol=tolerance * float(wanted.abs().max()), rtol=0)


def chosen(p, targets):
    return torch.where(targets >= 0, -p[torch.arange(len(p)), targets.clamp(min=0)].log(), 0)


def check_rows(backend, loss, vocab_size, dtype):
    torch.manual_seed(0)
    logits, teacher = (3 * torch.randn(2, 4, vocab_size) + 20).to(DEVICE, dtype)
    teacher[0, : vocab_size - 3] = -torch.inf  # whole tiles of it
    targets = torch.tensor([0, vocab_size - 1, -100, 5], device=DEVICE)
    exact, backend = logits.double().requires_grad_(), load(backend)
    logits.requires_grad_()
    q, p = exact.softmax(-1), teacher.double().softmax(-1)
    if loss == "cross-entropy":
        found, expected = [backend.cross_entropy(logits, targets)], [chosen(q, targets)]
    elif loss == "KL":
        found, expected = [backend.kl_divergence(logits, teacher)], [(p.xlogy(p) - p * q.log()).sum(-1)]
    else:  # A fifth of the teacher's probability lies outside the columns.
        normaliser = teacher.float().logsumexp(-1) - torch.tensor(0.8).log()
        found = backend.cross_entropy_and_l1(logits, targets, teacher, normaliser)
        expected = chosen(q, targets), (0.8 * p - q).abs().sum(-1) + 0.2
    assert_same(found, expected, [logits], [exact], 2e-5 if dtype == torch.float32 else 2e-3)


@pytest.mark.parametrize("loss", ["cross-entropy", "KL", "L1"])
@pytest.mark.parametrize(("vocab_size", "dtype"), [(11, torch.float32), (8200, torch.float32), (4096, torch.float16)])
def test_a_loss_and_its_gradient_are_its_definition(check, loss, vocab_size, dtype):
    check(check_rows, loss, vocab_size, dtype)


def check_posterior(backend, rows, vocab_size, latent_size, prior, gradient_dtype):
    torch.manual_seed(0)
    table = torch.nn.functional.normalize(torch.randn(vocab_size, latent_size), dim=-1)
    # At γ = −5 the prior is 150 times a cosine.
    strength = torch.logspace(-1, 2.2, rows)[:, None]
    inputs = torch.randn(rows, vocab_size), table, strength * table[torch.randint(vocab_size, (rows,))]
    ours, exact = ([x.to(DEVICE, dtype).requires_grad_() for x in inputs] for dtype in (torch.float32, torch.float64))
    targets = torch.randint(vocab_size, (rows,), device=DEVICE)
    found = load(backend).posterior(ours[0], ours[2] if prior else None, ours[1], targets, gradient_dtype)
    p = (exact[0] + prior * exact[2] @ exact[1].T).softmax(-1)
    tolerance = 1e-4 if gradient_dtype is None else 3e-3
    assert_same(found, (chosen(p, targets), p @ exact[1]), ours[: 2 + prior], exact[: 2 + prior], tolerance)


@pytest.mark.slow_if(lambda vocab_size: vocab_size > 2000)
@pytest.mark.parametrize(
    ("rows", "vocab_size", "latent_size", "prior", "gradient_dtype"),
    [(35, 150, 16, True, None), (3, 2100, 6, True, None), (2, 70, 32, False, None), (5, 64, 40, True, torch.float16)],
)
def test_the_posterior_and_its_gradients_are_their_definition(
    check, rows, vocab_size, latent_size, prior, gradient_dtype
):
    check(check_posterior, rows, vocab_size, latent_size, prior, gradient_dtype)


def check_alone(backend):
    torch.manual_seed(0)
    logits, evidence, table = (torch.randn(shape).to(DEVICE) for shape in ((40, 100), (40, 16), (100, 16)))
    losses, together = load(backend).posterior(logits, evidence, table, None)
    assert not losses.any()
    assert_close(load(backend).posterior(logits[37:38], evidence[37:38], table, None)[1], together[37:38])


def test_a_mean_needs_no_targets_and_no_company(check):
    check(check_alone)


def passes_check(spoilt):
    from lit_dlm_kernels.vocabulary import launch

    self_check.checked_kernels.cache_clear()
    try:
        if not spoilt:
            return self_check.checked_kernels(torch.device(DEVICE)) is launch
        with (
            mock.patch.object(launch, "kl_divergence", lambda logits, teacher: logits.logsumexp(-1)),
            pytest.warns(RuntimeWarning, match="KL is off by"),
        ):
            return self_check.checked_kernels(torch.device(DEVICE)) is not None
    finally:
        self_check.checked_kernels.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize("spoilt", [False, True])
def test_kernels_are_used_only_if_they_pass_their_check(with_triton, spoilt):
    assert with_triton(passes_check, spoilt) != spoilt


def compile_all(architecture, latent_sizes):
    launch, vocab_size = load("triton"), 151_936
    new = partial(torch.zeros, requires_grad=True)
    targets = torch.zeros(2, dtype=torch.int64)
    with compiling_for(architecture) as kernels:
        for dtype in (torch.bfloat16, torch.float32):
            logits = new(2, vocab_size, dtype=dtype)
            launch.cross_entropy(logits, targets).sum().backward()
            launch.kl_divergence(logits, logits.detach()).sum().backward()
            launch.cross_entropy_and_l1(logits, targets, logits.detach(), torch.zeros(2))[1].sum().backward()
        for size in latent_sizes:
            _, mean = launch.posterior(logits, new(2, size), new(vocab_size, size), targets, torch.bfloat16)
            mean.sum().backward()
    return kernels


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "latent_sizes"), [(80, [16, 64]), (86, [16]), (89, [16]), (90, [16, 32, 64])])
def test_all_compile_within_shared_memory_and_without_spills(with_compiler, architecture, latent_sizes):
    kernels = with_compiler(compile_all, architecture, latent_sizes)
    assert len(kernels) == 12 + 2 * len(latent_sizes)
    assert [(kernel.name, kernel.constants) for kernel in kernels if kernel.spilled_bytes] == []
    for kernel in kernels:
        assert kernel.shared_memory <= SHARED_MEMORY[architecture], kernel.constants
        assert not kernel.instructions & {"atom", "red"}, "Atomics would make the gradients vary between runs."
        assert bool(kernel.instructions & {"mma", "wgmma"}) == kernel.name.startswith("posterior")
