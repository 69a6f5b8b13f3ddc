"""The passes over one block of latents after each row's text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_dlm.backbone.cache import CachedLayout, KVCache
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.model import Backbone
from lit_dlm.decoding.row import Row
from lit_dlm.methods.sigma.denoiser import Denoiser
from lit_dlm.methods.sigma.schedule import precise


class _Plan(NamedTuple):
    layout: CachedLayout
    order: Tensor  # [N] each query's row in the clean tokens followed by the noisy ones
    outputs: Tensor  # the noisy queries as [branch, row, column], then each row's last clean one


class Window:
    """The first pass also reads, and so caches, the tokens that the last block committed.

    Noisy keys go to the scratch space after a row's text, one branch after the other, and are never kept.
    """

    def __init__(self, backbone: Backbone, denoiser: Denoiser, cache: KVCache, rows: Sequence[Row], size: int) -> None:
        self.backbone, self.denoiser, self.cache, self.rows, self.size = backbone, denoiser, cache, rows, size
        #: [R, H] after the first pass: the causal stream's state at each row's last token.
        self.last_clean: Tensor | None = None
        self._plans: dict[tuple[bool, ...], _Plan] = {}

    def noise(self) -> Tensor:
        """[R, B, d], each row's from its own generator."""
        draws = [torch.randn(self.size, self.denoiser.latent_size, generator=row.generator) for row in self.rows]
        return precise(torch.stack(draws), self.backbone.device)

    def read(self, inputs: Tensor, sees_prefix: tuple[bool, ...] = (True,), kind: str = "decode") -> Tensor:
        """One packed pass: inputs [branches, R, B, H] → hidden states of the same shape."""
        pending = [row.tokens[row.cached :] for row in self.rows]
        embeddings = inputs.flatten(0, 2).to(self.backbone.dtype)
        if any(pending):
            clean = self.backbone.embed(torch.tensor([token for tokens in pending for token in tokens]))
            embeddings, plan = torch.cat([clean, embeddings]), self._plan(sees_prefix)
        else:
            plan = self._plans[sees_prefix] = self._plans.get(sees_prefix) or self._plan(sees_prefix)
        hidden = self.backbone(embeddings[plan.order], plan.layout, plan.outputs)
        noisy = inputs.shape[:3].numel()
        if any(pending):
            self.last_clean = hidden[noisy:]
        for row in self.rows:
            row.cached = len(row.tokens)
            row.count_pass(kind)
        return hidden[:noisy].view_as(inputs)

    def _plan(self, sees_prefix: tuple[bool, ...]) -> _Plan:
        clean_count = sum(len(row.tokens) - row.cached for row in self.rows)
        queries: list[tuple[int, ...]] = []  # source, write index, position, second position, the two ranges
        clean, last_clean, widths = 0, [], []
        for index, row in enumerate(self.rows):
            end, first = len(row.tokens), len(queries)
            for position in range(row.cached, end):
                queries.append((clean, position, position, 0, 0, position + 1, 0, 0))
                clean += 1
            last_clean += [len(queries) - 1] * (row.cached < end)
            for branch, conditional in enumerate(sees_prefix):
                source, own = clean_count + (branch * len(self.rows) + index) * self.size, end + branch * self.size
                ranges = (0, end * conditional, own, own + self.size)
                queries += [(source + i, own + i, end + i, end, *ranges) for i in range(self.size)]
            widths.append(len(queries) - first)
        table = torch.from_numpy(np.array(queries, dtype=np.int64))
        layout = Layout(table[:, 2], table[:, 4:], table[:, 3])
        return _Plan(
            CachedLayout.over(self.cache, layout, table[:, 1], [row.slot for row in self.rows], widths),
            order=table[:, 0].to(self.backbone.device),
            outputs=torch.cat([table[:, 0].argsort()[clean_count:], torch.tensor(last_clean, dtype=torch.int64)]),
        )
