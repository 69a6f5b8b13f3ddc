"""A method's part in decoding."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from lit_dlm.backbone.cache import KVCache, Pass, Segment, lay_out_segments
from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.transfer import upload
from lit_dlm.decoding.launcher import Launcher
from lit_dlm.decoding.row import Row
from lit_dlm.decoding.sampler import Sampler


class Stepper(ABC):
    """Takes rows one step further. Rows come in rising order of slot.

    A stepper appends final tokens with `row.extend`, keeps `row.cached` true, and counts every pass. It plans
    on the host, hands the tensor work to `self.launch`, and reads the result back once in a step.
    """

    #: A key depends on the whole of its run of this many tokens, so the cache is filled and reused in such runs.
    granularity = 1
    #: How far past a row's limit a step may write.
    scratch = 0
    #: Whether it counts rounds of drafts, with `row.commit_round`.
    counts_drafts = False

    def __init__(self, backbone: Backbone, sampler: Sampler) -> None:
        self.backbone = backbone
        self.sampler = sampler
        self.launch = Launcher(backbone.device, sampler)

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
        self.backbone(*self._chunks(cache, rows, stops), torch.zeros(0, dtype=torch.int64))
        for row in rows:
            row.count_pass("prefill", forward=False)

    @abstractmethod
    def step(self, cache: KVCache, rows: Sequence[Row]) -> None: ...

    def ahead(self, row: Row) -> Sequence[int | None]:
        """To show to a watcher: what stands after the row's final tokens, with None for a mask."""
        return ()

    def _chunks(self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int]) -> Pass:
        """The pass that caches each row up to its stop."""
        segments = []
        for row, stop in zip(rows, stops, strict=True):
            segments.append(Segment.block_causal(row.slot, row.cached, row.tokens[row.cached : stop], self.granularity))
            row.cached = stop
        return lay_out_segments(cache, segments)


class NextTokenStepper(Stepper):
    """Autoregressive decoding: one token a pass, the first of them from the prefill."""

    def prefill(self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int]) -> None:
        ends = accumulate(stop - row.cached for row, stop in zip(rows, stops, strict=True))
        last = {row: end - 1 for row, stop, end in zip(rows, stops, ends, strict=True) if stop == len(row.tokens)}
        if not last:
            super().prefill(cache, rows, stops)
            return
        for row in rows:
            row.count_pass("prefill", forward=row in last)
        uniform = upload(self.sampler.uniform([row.generator for row in last], 1), self.backbone.device)
        _extend(list(last), self._next(self._chunks(cache, rows, stops), torch.tensor([*last.values()]), uniform))

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        for row in rows:
            row.count_pass("decode")
        inputs = self._chunks(cache, rows, [len(row.tokens) for row in rows])
        uniform = self.sampler.uniform([row.generator for row in rows], 1)
        _extend(rows, self.launch(self._next, inputs, torch.arange(len(rows)), uniform))

    def _next(self, inputs: Pass, outputs: Tensor, uniform: Tensor) -> Tensor:
        return self.sampler.choose(self.backbone.logits(self.backbone(*inputs, outputs)), uniform[:, 0])


def _extend(rows: Sequence[Row], tokens: Tensor) -> None:
    for row, token in zip(rows, tokens.tolist(), strict=True):
        row.extend([token])
