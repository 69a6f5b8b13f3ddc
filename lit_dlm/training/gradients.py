"""Between the backward pass and the weights: clipping, and skipping a step that is not finite."""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lit_dlm.errors import SharedError
from lit_dlm.training.distributed.sharding import whole

log = logging.getLogger(__name__)

# fp16's scaler finds its scale by overflowing, which takes it fewer steps than this.
MOST_SKIPPED_IN_A_ROW = 20


def spread_non_finite(loss: Tensor) -> Tensor:
    """The same loss, whose gradient is NaN if it is not finite. The reduction then tells all ranks."""
    return loss * torch.where(loss.detach().isfinite(), 1.0, torch.nan)


class GradientGate:
    """The norm is of the reduced gradient, so all ranks decide alike."""

    def __init__(self, steps: int, *, loss_is_scaled: bool) -> None:
        # Or a short run that has diverged would end as if it had gone well.
        self._most = MOST_SKIPPED_IN_A_ROW if loss_is_scaled else min(MOST_SKIPPED_IN_A_ROW, max(2, steps // 2))
        self.skipped_in_a_row = 0

    def __call__(self, parameters: Iterable[nn.Parameter], step: int, limit: float | None, by_value: bool) -> Tensor:
        """Clip the gradients, or drop them so that the optimiser does nothing. Returns their norm as it was."""
        trained = [parameter for parameter in parameters if parameter.grad is not None]
        norm = whole(nn.utils.get_total_norm([p.grad for p in trained if p.grad is not None]))
        self.skipped_in_a_row = 0 if norm.isfinite() else self.skipped_in_a_row + 1
        if self.skipped_in_a_row:
            for parameter in trained:
                parameter.grad = None
            log.warning(f"Step {step:,} is skipped: its loss or gradient is not finite.")
        elif limit and by_value:
            nn.utils.clip_grad_value_(trained, limit)
        elif limit:
            nn.utils.clip_grads_with_norm_(trained, limit, norm)
        if self.skipped_in_a_row >= self._most:
            raise SharedError(
                f"The loss or gradient of steps {step - self.skipped_in_a_row + 1:,} to {step:,} is not finite: "
                "lower model.optimizer.learning_rate."
            )
        return norm
