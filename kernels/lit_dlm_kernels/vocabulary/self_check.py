"""A trial run of the Triton kernels, since a driver, compiler or GPU that we have not met may break them."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import torch
from torch import Tensor

from lit_dlm_kernels.vocabulary import formulas

TOLERANCE = 2e-4  # as a share of the largest value, and below what plain tf32 would meet


@functools.cache
def checked_kernels(device: torch.device) -> ModuleType | None:
    """The module `launch`, if it agrees with the formulas. If it does not, warn with the cause."""
    # A new thread has none of the caller's grad mode, autocast or activation checkpointing hooks.
    with ThreadPoolExecutor(max_workers=1) as thread:
        trial = thread.submit(_compare_with_formulas, device)
    if (error := trial.exception()) is None:
        return trial.result()
    warnings.warn(
        f"The Triton vocabulary losses failed their check on {device}, so the slower PyTorch path is used. "
        f"{type(error).__name__}: {error}",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


def _compare_with_formulas(device: torch.device) -> ModuleType:
    from lit_dlm_kernels.vocabulary import launch

    expected, found = _run(formulas, torch.device("cpu"), torch.float64), _run(launch, device, torch.float32)
    for name, wanted in expected.items():
        error = ((found[name].cpu() - wanted).abs().max() / wanted.abs().max()).item()
        if not error <= TOLERANCE:  # Written so that NaN fails.
            raise ArithmeticError(f"{name} is off by {error:.1e} of its largest value.")
    return launch


def _run(backend: ModuleType, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    generator, rows, vocab_size = torch.Generator().manual_seed(0), 3, 4112
    logits, teacher, evidence, table = (
        torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(device, dtype).requires_grad_()
        for shape in ((rows, vocab_size), (rows, vocab_size), (rows, 16), (vocab_size, 16))
    )
    targets, teacher = torch.tensor([0, vocab_size - 1, 77], device=device), teacher.detach()
    losses, mean = backend.posterior(logits, evidence, table, targets)
    results = {
        "cross-entropy": backend.cross_entropy(logits, targets),
        "KL": backend.kl_divergence(logits, teacher),
        "L1": backend.cross_entropy_and_l1(logits, targets, teacher, teacher.logsumexp(-1))[1],
        "the posterior": losses + mean.square().sum(-1),
    }
    gradients = {
        f"the gradient of {name}": torch.autograd.grad(result.sum(), logits, retain_graph=True)[0]
        for name, result in results.items()
    }
    [gradients["the table's gradient"]] = torch.autograd.grad(results["the posterior"].sum(), table)
    return {name: result.detach() for name, result in (results | gradients).items()}
