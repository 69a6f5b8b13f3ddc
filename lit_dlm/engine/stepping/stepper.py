"""A method's part in decoding."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from lit_dlm.backbone.kv.cache import KVCache, Pass, Segment, lay_out_segments
from lit_dlm.backbone.model import Backbone
from lit_dlm.engine.row import Row
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.stepping.launcher import Launcher


class Stepper(ABC):
    """Takes rows one step further. Rows come in rising order of slot.

    A stepper appends final tokens with `row.extend`, keeps `row.cached` true, and counts every pass. It plans
    on the host, hands the tensor work to `self.launch`, and reads the result back once in a step.
    """

    #: A key depends on the whole of its run of this many tokens, so the cache is filled and reused in such runs.
    granularity = 1
    #: Whether a prompt may be read in several passes. If its keys depend on all of it, it may not.
    prefills_in_chunks = True
    #: How far past a row's limit a step may write.
    scratch = 0
    #: Whether it counts rounds of drafts, with `row.commit_round`.
    counts_drafts = False
    #: Whether each token comes from its next-token distribution, through the chooser's `choose` or `verify`.
    #: A request may then have log-probabilities, penalties and a grammar.
    is_left_to_right = False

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
        """How many of the `common` tokens that are cached for a slot its next prompt can skip."""
        return common - common % self.granularity

    def prefill(self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int]) -> None:
        """Cache each row up to its stop."""
        self.backbone(*self.lay_out_until(cache, rows, stops), torch.zeros(0, dtype=torch.int64))
        for row in rows:
            row.count_pass("prefill", forward=False)

    @abstractmethod
    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        """Take every row at least one pass further."""

    def ahead(self, row: Row) -> Sequence[int | None]:
        """To show to a watcher: what stands after the row's final tokens, with None for a mask."""
        return ()

    def lay_out_until(self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int]) -> Pass:
        """The pass that caches each row up to its stop. It moves `row.cached` there."""
        segments = []
        for row, stop in zip(rows, stops, strict=True):
            segments.append(Segment.block_causal(row.slot, row.cached, row.tokens[row.cached : stop], self.granularity))
            row.cached = stop
        return lay_out_segments(cache, segments)
