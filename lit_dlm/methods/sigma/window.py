"""The passes over one block of latents after each row's text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_dlm.backbone.cache import CachedLayout, KVCache, Pass
from lit_dlm.backbone.layout import Layout
from lit_dlm.decoding.row import Row
from lit_dlm.methods.sigma.schedule import precise


class Reading(NamedTuple):
    inputs: Pass  # with places for the noisy inputs, in the order [row, branch, column]
    outputs: Tensor  # [R, branches · B + 1] a row's noisy queries, and then its last clean one


class Window:
    """The first pass also reads, and so caches, the tokens that the last block committed.

    Noisy keys go to the scratch space after a row's text, one branch after the other, and are never kept.
    """

    def __init__(self, cache: KVCache, rows: Sequence[Row], size: int, latent_size: int, device: torch.device) -> None:
        self.cache, self.rows, self.size, self.latent_size, self.device = cache, rows, size, latent_size, device
        #: [R, H] after the first pass: the causal stream's state at each row's last token, if that was not cached.
        self.last_clean: Tensor | None = None
        self._readings: dict[tuple[bool, ...], Reading] = {}

    def noise(self) -> Tensor:
        """[R, B, d], each row's from its own generator."""
        draws = [torch.randn(self.size, self.latent_size, generator=row.generator) for row in self.rows]
        return precise(torch.stack(draws), self.device)

    def next_pass(self, sees_prefix: tuple[bool, ...], kind: str) -> Reading:
        """Plan and count one packed pass, with a branch for each entry of `sees_prefix`."""
        reading = self._readings.get(sees_prefix) or self._plan(sees_prefix)
        if all(row.cached == len(row.tokens) for row in self.rows):
            self._readings[sees_prefix] = reading
        for row in self.rows:
            row.cached = len(row.tokens)
            row.count_pass(kind)
        return reading

    def _plan(self, sees_prefix: tuple[bool, ...]) -> Reading:
        queries: list[tuple[int, ...]] = []  # token, write index, position, second position, the two ranges
        outputs, widths = [], []
        for index, row in enumerate(self.rows):
            end, first = len(row.tokens), len(queries)
            queries += [(row.tokens[at], at, at, 0, 0, at + 1, 0, 0) for at in range(row.cached, end)]
            noisy = len(queries)
            for branch, conditional in enumerate(sees_prefix):
                own = end + branch * self.size
                places = Pass.places((index * len(sees_prefix) + branch) * self.size, self.size)
                ranges = (0, end * conditional, own, own + self.size)
                queries += [(place, own + i, end + i, end, *ranges) for i, place in enumerate(places)]
            outputs.append([*range(noisy, len(queries)), max(first, noisy - 1)])
            widths.append(len(queries) - first)
        table = torch.from_numpy(np.array(queries, dtype=np.int64))
        slots, layout = [row.slot for row in self.rows], Layout(table[:, 2], table[:, 4:], table[:, 3])
        inputs = Pass(table[:, 0], CachedLayout.over(self.cache, layout, table[:, 1], slots, widths))
        return Reading(inputs, torch.tensor(outputs))
