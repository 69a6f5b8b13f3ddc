"""A trial run of the Triton kernels, since a driver, compiler or GPU that we have not met may break them."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import torch
from torch import Tensor

from lit_dlm_kernels.vocabulary import formulas

# As a share of the largest value. fp32's is below what plain tf32 would meet.
TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 3e-2}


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

    expected = _run(formulas, torch.device("cpu"), torch.float64, torch.float64)
    for dtype, tolerance in TOLERANCES.items():
        for name, found in _run(launch, device, dtype, torch.float32).items():
            error = ((found.cpu() - expected[name]).abs().max() / expected[name].abs().max()).item()
            if not error <= tolerance:  # Written so that NaN fails.
                raise ArithmeticError(f"{name} is off by {error:.1e} of its largest value, in {dtype}.")
    return launch


def _run(backend: ModuleType, device: torch.device, dtype: torch.dtype, wide: torch.dtype) -> dict[str, Tensor]:
    generator, rows, vocab_size = torch.Generator().manual_seed(0), 3, 4112
    shapes = (rows, vocab_size), (rows, vocab_size), (rows, 16), (vocab_size, 16)
    logits, teacher, evidence, table = (
        # Rounded, so that every dtype gets the same.
        torch.randn(shape, generator=generator, device="cpu", dtype=torch.bfloat16).to(device, own).requires_grad_()
        for shape, own in zip(shapes, (dtype, dtype, wide, wide), strict=True)
    )
    targets, teacher = torch.tensor([0, vocab_size - 1, 77], device=device), teacher.detach()
    losses, mean = backend.posterior(logits, evidence, table, targets)
    results = {
        "cross-entropy": backend.cross_entropy(logits, targets),
        "KL": backend.kl_divergence(logits, teacher),
        "L1": backend.cross_entropy_and_l1(logits, targets, teacher, teacher.to(wide).logsumexp(-1))[1],
        "the posterior": losses + mean.square().sum(-1),
    }
    gradients = {
        f"the gradient of {name}": torch.autograd.grad(result.sum(), logits, retain_graph=True)[0]
        for name, result in results.items()
    }
    names = "the table's gradient", "the evidence's gradient"
    gradients |= zip(names, torch.autograd.grad(results["the posterior"].sum(), (table, evidence)), strict=True)
    return {name: result.detach() for name, result in (results | gradients).items()}
