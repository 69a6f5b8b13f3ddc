"""The losses through Triton: allocate the results, launch the kernels, and join them to autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_dlm_kernels.sizes import cdiv, power_of_two
from lit_dlm_kernels.vocabulary.posterior_kernels import posterior_gradients, posterior_parts
from lit_dlm_kernels.vocabulary.row_kernels import KL, L1, NONE, row_gradients, row_losses

ROW_SETTINGS = {"TILE": 4096, "num_warps": 8, "enable_fp_fusion": True}
# The same for any number of rows, so that a row's result does not depend on its company.
SPLIT = 2048


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return _RowLosses.apply(logits, targets, logits.detach(), None, NONE.value)[0]


def kl_divergence(logits: Tensor, teacher: Tensor) -> Tensor:
    return _RowLosses.apply(logits, _no_targets(logits), teacher, None, KL.value)[1]


def cross_entropy_and_l1(
    logits: Tensor, targets: Tensor, teacher: Tensor, log_normaliser: Tensor
) -> tuple[Tensor, Tensor]:
    return _RowLosses.apply(logits, targets, teacher, log_normaliser, L1.value)


def posterior(
    logits: Tensor,
    evidence: Tensor | None,
    table: Tensor,
    targets: Tensor | None,
    gradient_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    targets = _no_targets(logits) if targets is None else targets
    return _Posterior.apply(logits, evidence, table, targets, gradient_dtype or logits.dtype)


class _RowLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, teacher: Tensor, given: Tensor | None, distance: int
    ) -> tuple[Tensor, Tensor]:
        (rows, vocab_size), ctx.distance = logits.shape, distance
        normalisers, losses, distances, signs, found = (logits.new_empty(rows, dtype=torch.float32) for _ in range(5))
        inputs = *(x.contiguous() for x in (logits, targets, teacher, found if given is None else given)), normalisers
        with torch.cuda.device_of(logits):
            row_losses[(rows,)](*inputs, losses, distances, signs, vocab_size, DISTANCE=distance, **ROW_SETTINGS)
        ctx.save_for_backward(*inputs, signs)
        return losses, distances

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_losses: Tensor, d_distances: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        d_logits = torch.empty_like(saved[0])
        rows, vocab_size = d_logits.shape
        with torch.cuda.device_of(d_logits):
            row_gradients[rows, cdiv(vocab_size, ROW_SETTINGS["TILE"])](
                *saved, d_losses.contiguous(), d_distances.contiguous(), d_logits, vocab_size,
                DISTANCE=ctx.distance, **ROW_SETTINGS,
            )  # fmt: skip
        return d_logits, None, None, None, None


class _Posterior(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, evidence: Tensor | None, table: Tensor, targets: Tensor, gradient_dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        rows, (vocab_size, latent_size) = len(logits), table.shape
        ctx.settings, ctx.dtype = {"PRIOR": evidence is not None, **_tiles(latent_size)}, gradient_dtype
        evidence = table.new_zeros(rows, latent_size) if evidence is None else evidence
        inputs, splits = [x.contiguous() for x in (logits, evidence, table, targets)], cdiv(vocab_size, SPLIT)
        peaks, totals, chosen = (table.new_empty(rows, splits) for _ in range(3))
        sums = table.new_empty(rows, splits, latent_size)
        with torch.cuda.device_of(logits):
            posterior_parts[cdiv(rows, ctx.settings["ROW_TILE"]), splits](
                *inputs, peaks, totals, chosen, sums, rows, vocab_size, latent_size, SPLIT=SPLIT, **ctx.settings
            )
        peak = peaks.amax(1)
        rescale = (peaks - peak[:, None]).exp()
        total = (totals * rescale).sum(1)
        mean = (sums * rescale[..., None]).sum(1) / total[:, None]
        ctx.save_for_backward(*inputs, peak, total, mean)
        return (peak - chosen.sum(1) + total.log()).where(targets >= 0, 0), mean

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_losses: Tensor, d_mean: Tensor) -> tuple[Tensor | None, ...]:
        logits, evidence, table, targets, peak, total, mean = ctx.saved_tensors
        _, for_evidence, for_table, *_ = ctx.needs_input_grad
        d_losses = d_losses.where(targets >= 0, 0).contiguous()
        d_logits, d_table = torch.empty_like(logits, dtype=ctx.dtype), torch.empty_like(table)
        with torch.cuda.device_of(logits):
            posterior_gradients[(cdiv(len(table), ctx.settings["TILE"]),)](
                logits, evidence, table, targets, peak, total, d_losses, d_mean.contiguous(),
                d_losses - (d_mean * mean).sum(-1), d_logits, d_table, len(logits), *table.shape,
                TRAINS_TABLE=for_table, **ctx.settings,
            )  # fmt: skip
        unrounded = {"out_dtype": torch.float32} if logits.is_cuda and ctx.dtype != torch.float32 else {}
        d_evidence = torch.mm(d_logits, table.to(ctx.dtype), **unrounded).float() if for_evidence else None  # type: ignore[call-overload]
        return d_logits, d_evidence, d_table if for_table else None, None, None


def _tiles(latent_size: int) -> dict[str, int]:
    width = max(16, power_of_two(latent_size))
    rows, warps = (32, 4) if width <= 32 else (16, 8)  # Larger tiles spill.
    return {"ROW_TILE": rows, "TILE": 32, "WIDTH": width, "num_warps": warps, "num_stages": 2, "enable_fp_fusion": True}


def _no_targets(logits: Tensor) -> Tensor:
    return logits.new_full((len(logits),), -1, dtype=torch.int64)
