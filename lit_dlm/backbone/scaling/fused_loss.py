"""A linear layer and a loss on its logits as one operation, which forms the gradients while it has the logits.

The logits are made a chunk of rows at a time, and only once. That needs each row's weight in the loss beforehand.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_dlm.backbone import losses
from lit_dlm.backbone.scaling import matmuls
from lit_dlm.backbone.scaling.sequences import own_rows
from lit_dlm.backbone.transfer import upload

# fp16's loss scale comes too late for these gradients, so the largest weight is brought to this.
FP16_WEIGHT = 2.0**10


class Product(NamedTuple):
    """inputs weightᵀ + bias"""

    inputs: Tensor  # [N, H]
    weight: Tensor  # [V, H]
    bias: Tensor | None = None


class Loss(NamedTuple):
    total: Tensor  # Σ weights · terms, whose gradients are ready
    terms: Tensor  # [N] or [N, k]. A gradient through these makes the logits again


def fused_loss(
    products: Sequence[Product],
    terms_of: Callable[..., Tensor],
    *rows: Tensor,
    weights: Tensor | float | None,
    shared: Sequence[Tensor] = (),
    in_fp32: bool = False,
    group: int = 1,
) -> Loss:
    """The terms of each of N rows, and their weighted sum. The matmuls are in autocast's dtype.

    Args:
        products: The logits are their sum.
        terms_of: From a chunk's logits [n, V], its part of each of `rows`, and `shared`, to its terms [n] or [n, k].
            Only its arguments get gradients.
        rows: Each [N, ...].
        weights: In the shape of the terms, or one for all. With None the total is 0, and no gradient is prepared.
        shared: What all rows read.
        in_fp32: Leave the matmuls' sums unrounded.
        group: Runs of so many rows stay in one chunk, for terms that depend on their neighbours.
    """
    device, own = products[0].inputs.device, own_rows(len(products[0].inputs), group)
    if weights is not None:
        weights = upload(torch.as_tensor(weights).float(), device)
        weights = weights[own.rows] if weights.ndim else weights
    plan = _Plan(terms_of, len(products), len(rows), matmuls.compute_dtype(products[0].weight), in_fp32, group)
    tensors = [x for inputs, weight, bias in products for x in (inputs[own.rows], weight, bias)]
    tensors += [*(x[own.rows] for x in rows), *shared]
    prepares = weights is not None and torch.is_grad_enabled()
    total, terms = _FusedLoss.apply(plan, prepares, weights, *tensors)
    return Loss(own.add_up(total), own.gather(terms))


@dataclass(frozen=True)
class _Plan:
    terms_of: Callable[..., Tensor]
    products: int
    rows: int
    dtype: torch.dtype
    in_fp32: bool
    group: int

    def run(
        self, tensors: Sequence[Any], needed: Sequence[bool], weights: Tensor | None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The terms, and for each `needed` tensor the gradient of Σ weights · terms."""
        first_row, unit = 3 * self.products, None
        if weights is not None and self.dtype == torch.float16 and weights.numel():
            unit = (weights.abs().amax() / FP16_WEIGHT).clamp(min=torch.finfo(torch.float32).tiny)
            weights = weights / unit
        matrices = [weight.to(self.dtype) for weight in tensors[1:first_row:3]]
        by_row = {*range(0, first_row, 3), *range(first_row, first_row + self.rows)}
        pieces: dict[int, list[Tensor]] = {place: [] for place in by_row}
        sums: dict[int, Tensor] = {}
        terms = []
        for chunk in self._chunks(tensors[0], len(matrices[0])):
            own = [x[chunk] if place in by_row else x for place, x in enumerate(tensors)]
            inputs = [x.to(self.dtype) for x in own[:first_row:3]]
            logits = self._logits(inputs, matrices, own[2:first_row:3])
            if weights is None or not any(needed):
                terms.append(self.terms_of(logits, *own[first_row:]))
                continue
            weight = weights[chunk] if weights.ndim else weights
            found, d_logits, others = self._differentiate(logits, own[first_row:], needed[first_row:], weight)
            terms.append(found)
            del logits
            for x, matrix, place in zip(inputs, matrices, range(0, first_row, 3), strict=True):
                if needed[place]:
                    pieces[place].append(matmuls.linear(d_logits, matrix.T))
                if needed[place + 1]:
                    sums[place + 1] = matmuls.add_weight_gradient(sums.get(place + 1), d_logits, x)
                if needed[place + 2]:
                    sums[place + 2] = sums.get(place + 2, 0) + d_logits.sum(0, dtype=torch.float32)
            for place, gradient in others.items():
                if (place := first_row + place) in by_row:
                    pieces[place].append(gradient)
                else:
                    sums[place] = sums.get(place, 0) + gradient
            del d_logits
        sums |= {place: torch.cat(parts) for place, parts in pieces.items() if parts}
        if unit is not None:
            sums = {place: gradient.float() * unit for place, gradient in sums.items()}
        return torch.cat(terms), [sums.get(place) for place in range(len(tensors))]

    def _chunks(self, inputs: Tensor, vocab_size: int) -> list[slice]:
        """At least one, since ranks wait for the gradients of a share that is empty."""
        size = self.group * max(1, losses.logits_per_chunk(inputs.device.type) // (vocab_size * self.group))
        return [slice(first, first + size) for first in range(0, max(1, len(inputs)), size)]

    def _logits(self, inputs: Sequence[Tensor], matrices: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Tensor:
        parts = [matmuls.linear(x, matrix, in_fp32=self.in_fp32) for x, matrix in zip(inputs, matrices, strict=True)]
        logits, *others = [*parts, *(bias for bias in biases if bias is not None)]
        for other in others:
            logits = logits.float().add_(other)
        return logits

    def _differentiate(
        self, logits: Tensor, others: Sequence[Tensor], needed: Sequence[bool], weights: Tensor
    ) -> tuple[Tensor, Tensor, dict[int, Tensor]]:
        logits.requires_grad_().grad_dtype = None  # type: ignore[attr-defined]  # a kernel may round it at once
        others = [x.detach().requires_grad_(wanted) for x, wanted in zip(others, needed, strict=True)]
        places = [place for place, wanted in enumerate(needed) if wanted]
        with torch.enable_grad():
            terms = self.terms_of(logits, *others)
        wanted = [logits, *(others[place] for place in places)]
        with torch.autocast(logits.device.type, enabled=False):
            d_logits, *found = torch.autograd.grad(terms, wanted, weights.expand_as(terms), materialize_grads=True)
        return terms.detach(), d_logits.to(self.dtype), dict(zip(places, found, strict=True))


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, prepares: bool, weights: Tensor | None, *tensors: Any) -> tuple[Tensor, Tensor]:
        terms, gradients = plan.run(tensors, ctx.needs_input_grad[3:], weights if prepares else None)
        ctx.plan, ctx.autocast = plan, matmuls.autocast_as_now(terms.device)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(terms if ctx.needs_input_grad[2] else None, *tensors, *gradients)
        return terms.new_zeros(()) if weights is None else (weights * terms).sum(), terms

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor | None, d_terms: Tensor | None) -> tuple[Tensor | None, ...]:
        terms, *saved = ctx.saved_tensors
        tensors, ready = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        gradients = [None if x is None or d_total is None else x * d_total for x in (terms, *ready)]
        if d_terms is not None:
            with ctx.autocast():
                _, again = ctx.plan.run(tensors, ctx.needs_input_grad[3:], d_terms)
            gradients[1:] = [b if a is None else a + b for a, b in zip(gradients[1:], again, strict=True)]
        return None, None, *gradients
