"""The losses in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(_wide(logits), targets, reduction="none")


def kl_divergence(logits: Tensor, teacher: Tensor) -> Tensor:
    return F.kl_div(_wide(logits).log_softmax(-1), _wide(teacher).softmax(-1), reduction="none").sum(-1)


def cross_entropy_and_l1(
    logits: Tensor, targets: Tensor, teacher: Tensor, log_normaliser: Tensor
) -> tuple[Tensor, Tensor]:
    log_q, p = _wide(logits).log_softmax(-1), (_wide(teacher) - log_normaliser[:, None]).exp()
    return F.nll_loss(log_q, targets, reduction="none"), (log_q.exp() - p).abs().sum(-1) + 1 - p.sum(-1)


def posterior(
    logits: Tensor, evidence: Tensor | None, table: Tensor, targets: Tensor | None, _: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    logits = _wide(logits) if evidence is None else torch.addmm(_wide(logits), evidence, table.T)
    losses = logits.new_zeros(logits.shape[0]) if targets is None else cross_entropy(logits, targets)
    return losses, logits.softmax(-1) @ table


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
