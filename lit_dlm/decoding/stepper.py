"""A method's part in decoding."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from lit_dlm.backbone.cache import KVCache, Segment, lay_out_segments
from lit_dlm.backbone.model import Backbone
from lit_dlm.decoding.row import Row
from lit_dlm.decoding.sampler import Sampler


class Stepper(ABC):
    """Takes rows one step further. Rows come in rising order of slot.

    A stepper appends final tokens with `row.extend`, keeps `row.cached` true, and counts every pass.
    """

    #: A key depends on the whole of its run of this many tokens, so the cache is filled and reused in such runs.
    granularity = 1
    #: How far past a row's limit a step may write.
    scratch = 0

    def __init__(self, backbone: Backbone, sampler: Sampler) -> None:
        self.backbone = backbone
        self.sampler = sampler

    def prefill_length(self, row: Row) -> int:
        """How much of the prompt to cache before the first step."""
        return row.prompt_length

    def reusable_length(self, row: Row) -> int:
        """How much of a finished row's cache is what a prefill of the same tokens would have written."""
        return min(row.cached, len(row.tokens))

    def reuse(self, slot: int, common: int, prompt_length: int) -> int:
        """How many of the `common` tokens that a slot holds already its next prompt can skip."""
        return common - common % self.granularity

    def prefill(self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int]) -> None:
        """Cache each row up to its stop."""
        self._cache_chunks(cache, rows, stops, outputs=[])
        for row in rows:
            row.count_pass("prefill", forward=False)

    @abstractmethod
    def step(self, cache: KVCache, rows: Sequence[Row]) -> None: ...

    def _cache_chunks(self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int], outputs: list[int]) -> Tensor:
        segments = []
        for row, stop in zip(rows, stops, strict=True):
            segments.append(Segment.block_causal(row.slot, row.cached, row.tokens[row.cached : stop], self.granularity))
            row.cached = stop
        return self.backbone(*lay_out_segments(cache, segments), torch.tensor(outputs, dtype=torch.int64))


class NextTokenStepper(Stepper):
    """Autoregressive decoding: one token a pass, the first of them from the prefill."""

    def prefill(self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int]) -> None:
        self._advance(cache, rows, stops, "prefill")

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        self._advance(cache, rows, [len(row.tokens) for row in rows], "decode")

    def _advance(self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int], kind: str) -> None:
        yielding, outputs, width = [], [], 0
        for row, stop in zip(rows, stops, strict=True):
            width += stop - row.cached
            row.count_pass(kind, forward=stop == len(row.tokens))
            if stop == len(row.tokens):
                yielding.append(row)
                outputs.append(width - 1)
        hidden = self._cache_chunks(cache, rows, stops, outputs)
        if yielding:
            tokens = self.sampler.choose(self.backbone.logits(hidden), [row.generator for row in yielding])
            for row, token in zip(yielding, tokens.tolist(), strict=True):
                row.extend([token])
