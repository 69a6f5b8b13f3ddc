"""Choosing tokens in a pass whose rows have temperatures, top-k and top-p of their own."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lit_dlm.engine.sampler import Sampler, draw_tokens

GREEDY = Sampler()


class Chooser(Protocol):
    """Turns a pass's logits into tokens, by each row's temperature, top-k and top-p. A `Sampler` is one."""

    @property
    def is_greedy(self) -> bool:
        """Whether every row takes the most likely token."""

    def probabilities(self, logits: Tensor) -> Tensor:
        """[n, V] → the distributions that are sampled from."""

    def choose(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """Logits [n, V] and uniform numbers [n] → [n] tokens."""


class RowChooser(NamedTuple):
    """`Sampler.probabilities` and `choose`, with the settings as a tensor, so that one graph serves all their values.

    Logits are [R · n, V], with each row's n together.
    """

    settings: Tensor  # [R, 3] temperature, top-k, top-p
    truncates: bool  # whether any row has a top-k or top-p, which takes a sort

    @property
    def is_greedy(self) -> bool:
        return False

    def probabilities(self, logits: Tensor) -> Tensor:
        temperature, top_k, top_p = self.settings.repeat_interleave(len(logits) // len(self.settings), 0).split(1, 1)
        peak, best = logits.max(-1, keepdim=True)
        scaled = (logits - peak) / temperature.clamp(min=1e-30)
        # A greedy row takes the first of equal peaks, as argmax does.
        dropped = (temperature == 0) & (torch.arange(logits.shape[-1], device=logits.device) != best)
        scaled = scaled.masked_fill(dropped, -torch.inf)
        if self.truncates:
            ranked, order = scaled.sort(descending=True, stable=True)
            last = top_k.where(top_k > 0, logits.shape[-1]).clamp(max=logits.shape[-1]).long() - 1
            beyond = ranked < ranked.gather(-1, last)
            kept = ranked.masked_fill(beyond, -torch.inf).softmax(-1)
            beyond |= (kept.cumsum(-1) - kept >= top_p.clamp(min=1e-30)) & (top_p < 1)
            scaled = scaled.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
        return scaled.softmax(-1)

    def choose(self, logits: Tensor, uniform: Tensor) -> Tensor:
        return draw_tokens(self.probabilities(logits), uniform)


def chooser_for(samplers: Sequence[Sampler], *, as_tensors: bool) -> Chooser:
    """The cheapest that serves these rows. Unless `as_tensors`, rows that agree get their sampler itself."""
    if not any(sampler.temperature for sampler in samplers):
        return GREEDY
    settings = [(sampler.temperature, sampler.top_k, sampler.top_p) for sampler in samplers]
    if not as_tensors and len(set(settings)) == 1:
        return samplers[0]
    truncates = any(temperature and (top_k or top_p < 1) for temperature, top_k, top_p in settings)
    return RowChooser(torch.tensor(settings, dtype=torch.float32), truncates)
