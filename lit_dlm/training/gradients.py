"""Between the backward pass and the weights: clipping, and skipping a step that is not finite."""

import logging
from collections.abc import Callable, Iterable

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
    """The norm is of the reduced gradient, so all ranks decide alike.

    A fused optimiser skips a step by a flag on the device. The host then need not wait for the norm, and plans the
    next step while a GPU still runs this one. It learns of a skipped step one step later.
    """

    def __init__(self, steps: int, *, loss_is_scaled: bool, report: Callable[[int, int], None]) -> None:
        """`report` gets each skipped step, and how many in a row that makes."""
        # Or a short run that has diverged would end as if it had gone well.
        self._most = MOST_SKIPPED_IN_A_ROW if loss_is_scaled else min(MOST_SKIPPED_IN_A_ROW, max(2, steps // 2))
        self._steps, self._loss_is_scaled, self._report = steps, loss_is_scaled, report
        self._unread: tuple[int, Callable[[], bool]] | None = None
        self.skipped_in_a_row = 0

    def __call__(
        self,
        parameters: Iterable[nn.Parameter],
        optimizer: torch.optim.Optimizer,
        step: int,
        limit: float | None,
        by_value: bool,
    ) -> Tensor:
        """Clip the gradients, or see that the optimiser does nothing. Returns their norm as it was."""
        trained = [parameter for parameter in parameters if parameter.grad is not None]
        norm = whole(nn.utils.get_total_norm([p.grad for p in trained if p.grad is not None]))
        is_bad = ~norm.isfinite()
        self.catch_up()
        self._unread = step, _read_later(is_bad)
        # The flag is that of fp16's scaler, and stays the scaler's where there is one.
        takes_flag = not self._loss_is_scaled and all(group.get("fused") for group in optimizer.param_groups)
        if takes_flag := takes_flag and isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
            optimizer.found_inf = is_bad.float()  # type: ignore[attr-defined]
        if not takes_flag or norm.is_cpu or step >= self._steps:
            self.catch_up()
        if self.skipped_in_a_row and not takes_flag:
            for parameter in trained:
                parameter.grad = None
        elif limit and by_value:
            nn.utils.clip_grad_value_(trained, limit)
        elif limit:
            nn.utils.clip_grads_with_norm_(trained, limit, norm)
        return norm

    def catch_up(self) -> None:
        """Learn whether the last step was skipped."""
        if self._unread is None:
            return
        (step, is_skipped), self._unread = self._unread, None
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if is_skipped() else 0
        if self.skipped_in_a_row:
            log.warning(f"Step {step:,} is skipped: its loss or gradient is not finite.")
            self._report(step, self.skipped_in_a_row)
        if self.skipped_in_a_row >= self._most:
            raise SharedError(
                f"The loss or gradient of steps {step - self.skipped_in_a_row + 1:,} to {step:,} is not finite: "
                "lower model.optimizer.learning_rate."
            )


def _read_later(flag: Tensor) -> Callable[[], bool]:
    """Reading a tensor waits for all that a GPU has queued. This waits only for what came before the flag."""
    if not flag.is_cuda:
        return flag.__bool__
    on_host, copied = flag.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record(torch.cuda.current_stream(flag.device))

    def read() -> bool:
        copied.synchronize()
        return bool(on_host)

    return read
