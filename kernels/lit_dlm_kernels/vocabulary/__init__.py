"""Losses on rows of logits [n, V] of any float dtype. They compute in fp32.

On CUDA each is a Triton kernel that reads the logits, and another that writes their gradient. Elsewhere it is its
formula in torch.
"""

from typing import Any

import torch
from torch import Tensor

from lit_dlm_kernels.vocabulary import formulas
from lit_dlm_kernels.vocabulary.self_check import checked_kernels

__all__ = ["cross_entropy", "cross_entropy_and_l1", "kl_divergence", "posterior"]

MAX_LATENT_SIZE = 64


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """−log softmax(logits)[target], as [n]. It is 0 for a target of −100."""
    return _backend(logits).cross_entropy(logits, targets)


def kl_divergence(logits: Tensor, teacher: Tensor) -> Tensor:
    """KL(softmax(teacher) ‖ softmax(logits)), as [n]. The teacher gets no gradient."""
    return _backend(logits).kl_divergence(logits, teacher.detach())


def cross_entropy_and_l1(
    logits: Tensor, targets: Tensor, teacher: Tensor, log_normaliser: Tensor
) -> tuple[Tensor, Tensor]:
    """`cross_entropy`, and ‖exp(teacher − log_normaliser) − softmax(logits)‖₁. The teacher gets no gradient.

    The columns may be a part of the teacher's vocabulary. Its probability outside them is added to the distance.
    """
    return _backend(logits).cross_entropy_and_l1(logits, targets, teacher.detach(), log_normaliser.detach())


def posterior(
    logits: Tensor,
    evidence: Tensor | None,
    table: Tensor,
    targets: Tensor | None = None,
    gradient_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """With p = softmax(logits + evidence tableᵀ): −log p[target] as [n], and p table as [n, d].

    This is attention with the queries `evidence` [n, d] and a bias, whose keys and values are `table` [V, d].
    Without targets the first result is 0. The logits' gradient may be rounded to `gradient_dtype`.
    """
    backend = _backend(logits) if table.shape[1] <= MAX_LATENT_SIZE else formulas
    with torch.autocast(logits.device.type, enabled=False):
        return backend.posterior(logits, evidence, table, targets, gradient_dtype)


def _backend(logits: Tensor) -> Any:
    is_fit = logits.is_cuda and logits.dtype != torch.float64 and not torch.compiler.is_compiling()
    return (is_fit and len(logits) and checked_kernels(logits.device)) or formulas
