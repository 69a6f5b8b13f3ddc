"""Muon for some parameter groups and AdamW for the others, as the one optimiser that Lightning steps."""

from collections.abc import Callable
from typing import Any

import torch


class MuonWithAdamW(torch.optim.Optimizer):
    """A group says by its `muon` entry which rule it takes."""

    def __init__(self, groups: list[dict[str, Any]], *, momentum: float, betas: tuple[float, float], fused: bool):
        self._rules: dict[bool, torch.optim.Optimizer] = {}
        if hidden := [group for group in groups if group["muon"]]:
            # Its updates then have AdamW's size, so both rules share one learning rate and weight decay.
            self._rules[True] = torch.optim.Muon(hidden, momentum=momentum, adjust_lr_fn="match_rms_adamw")
        if others := [group for group in groups if not group["muon"]]:
            self._rules[False] = torch.optim.AdamW(others, betas=betas, fused=fused)
        super().__init__(groups, {})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for muon, rule in self._rules.items():
            # Loading a checkpoint replaces both.
            rule.param_groups = [group for group in self.param_groups if group["muon"] == muon]
            rule.state = self.state
            rule.step()
        return loss
