"""How far each layer has moved from the weights that the run started with."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, nn

from lit_dlm.callbacks.reporting import log_figure, log_scalars, mean_over_ranks, plot_by_index
from lit_dlm.callbacks.study import Study
from lit_dlm.errors import require
from lit_dlm.methods.base import Method
from lit_dlm.training.distributed.sharding import own_class, whole

log = logging.getLogger(__name__)

PARTS = {"attention": "attn|attention", "mlp": "mlp|ffn|feed_forward"}


class WeightDrift(Study):
    """The mean of |W − W_start| over each layer's attention projections, and over those of its MLP."""

    def claims(self) -> list[str]:
        return ["the tags weight_drift/"]

    def check(self, module: Method) -> None:
        require(
            any(weight.requires_grad for *_, linear in _projections(module) for weight in linear.parameters()),
            f"{own_class(module).__name__} trains no attention or MLP projection of its backbone.",
        )

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        super().setup(trainer, module, stage)
        self._start: dict[str, Tensor] | None = None
        if stage == "validate":
            log.warning("WeightDrift measures nothing in `validate`, which does not have the starting weights.")
        if stage == "fit":
            # No checkpoint has been restored yet, so a run that resumes has its starting weights here too.
            # The ranks divide the copy among them, on the host. Adapters need none: they are the difference.
            self._start = {
                name: _own_rows(trainer, linear.weight.detach()).to("cpu", copy=True)
                for name, *_, linear in _projections(module)
                if not hasattr(linear, "lora_A")
            }

    @torch.no_grad()
    def measure(self, trainer: Trainer, module: Method) -> None:
        if self._start is None:
            return
        parts = []
        for name, part, layer, linear in _projections(module):
            if name in self._start:
                now = _own_rows(trainer, whole(linear.weight))
                change = now.float() - self._start[name].to(now.device)
            else:
                down, up = (whole(half["default"].weight) for half in (linear.lora_A, linear.lora_B))
                change = module.backbone.lora_scale * _own_rows(trainer, up) @ down
            parts.append({f"{part}/layer={layer}": (change.abs().sum(), change.numel())})
        drift = mean_over_ranks(parts)
        log_scalars(trainer, {f"weight_drift/{key}": value for key, value in drift.items()})

        def draw(axes: Any) -> None:
            for part in PARTS:
                by_layer = {int(key.partition("=")[2]): drift[key] for key in drift if key.startswith(part)}
                plot_by_index(axes, by_layer, "layer", "mean |W − W_start|", part)
            axes.legend()

        log_figure(trainer, "weight_drift/figure", 1, draw)


def _projections(module: Method) -> Iterator[tuple[str, str, int, Any]]:
    """Each one's name, part, layer and module. An adapted one counts as a whole."""
    for name, linear in module.backbone.transformer.named_modules():
        is_projection = isinstance(linear, nn.Linear) or hasattr(linear, "lora_A")
        if is_projection and not re.search(r"\.(base_layer|lora_)", name):
            for part, pattern in PARTS.items():
                if found := re.search(rf"\.(\d+)\.\w*(?:{pattern})\w*\.", name):
                    yield name, part, int(found[1]), linear


def _own_rows(trainer: Trainer, matrix: Tensor) -> Tensor:
    return matrix.tensor_split(trainer.world_size)[trainer.global_rank]
