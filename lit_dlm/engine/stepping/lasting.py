"""Steppers that outlive a call, and serve requests with different settings in one pass."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lit_dlm.backbone.decoders import Decoder
from lit_dlm.backbone.kv.cache import KVCache, Pass
from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.transfer import int_tensor, map_tensors, upload
from lit_dlm.engine.row import Row, unless_not_finite
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.stepping.choosing import Chooser, chooser_for
from lit_dlm.engine.stepping.steered import SteeredChooser
from lit_dlm.engine.stepping.stepper import Stepper


def is_built_in(setting: object) -> bool:
    """Whether its class is Python's or this package's, and not a user's own."""
    return type(setting).__module__.partition(".")[0] in ("builtins", "lit_dlm")


class LastingStepper(Stepper):
    """A stepper that the model keeps between calls, with its CUDA graphs and its prefix cache.

    So it must keep what belongs to a request in `row.state` or the row's pages, and read the `row_settings` from
    `row.sampler`. A step writes no further than `scratch` past a row's tokens.
    """

    #: The sampler's settings in which the rows of one pass may differ.
    row_settings: tuple[str, ...] = ("max_new_tokens", "stop_strings", "seed", "temperature", "top_k", "top_p")

    def __init__(self, backbone: Backbone, sampler: Sampler) -> None:
        super().__init__(backbone, sampler)
        self.decoder = Decoder(backbone.transformer)
        # A sampler from outside the package may override how a token is chosen, by any of its settings.
        self.mixes_settings = is_built_in(sampler)

    def signature(self) -> tuple[Any, ...] | None:
        """Steppers of one model with equal signatures can stand in for each other. With None, no other can."""
        shared = [getattr(self.sampler, one.name) for one in fields(self.sampler) if one.name not in self.row_settings]
        if not all(map(is_built_in, [self.sampler, *shared])):  # two such objects may be equal, and yet differ
            return None
        return type(self), type(self.sampler), shared, self.made_from()

    def made_from(self) -> Any:
        """What it was given beside the backbone and the sampler, and that does not follow from the weights."""

    def use(self, decoder: Decoder, cache: PagedCache) -> None:
        """Take the decoder and the cache of all its steps. This is called once, before its first row."""
        self.decoder = decoder

    def chooser(self, rows: Sequence[Row]) -> Chooser:
        """What picks these rows' tokens, each by its own temperature, top-k and top-p."""
        samplers = [row.sampler for row in rows]
        plain = chooser_for(samplers, as_tensors=self.launch.static) if self.mixes_settings else self.sampler
        return SteeredChooser(plain, rows) if any(row.steering for row in rows) else plain

    def uniform(self, chooser: Chooser, rows: Sequence[Row], count: int) -> Tensor:
        """[rows, count] numbers to choose tokens with. A greedy row draws none, in whatever company."""
        if self.mixes_settings and chooser.is_greedy:
            return torch.zeros(len(rows), count)
        return torch.cat([row.sampler.uniform([row.generator], count) for row in rows])

    def prefill_prompts(
        self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int], *, yields_token: bool
    ) -> tuple[list[Row], Tensor]:
        """`prefill`, and the rows whose prompts it completes, with the final states [n, H] of their last tokens."""
        ends = accumulate(stop - row.cached for row, stop in zip(rows, stops, strict=True))
        last = {row: end - 1 for row, stop, end in zip(rows, stops, ends, strict=True) if stop == len(row.tokens)}
        for row in rows:
            row.count_pass("prefill", forward=yields_token and row in last)
        return list(last), self.backbone(*self.lay_out_until(cache, rows, stops), int_tensor([*last.values()]))

    def extend_by_one(self, rows: Sequence[Row], hidden: Tensor) -> None:
        """Give each row the token that follows its final state."""
        if rows:
            chooser = self.chooser(rows)
            plan = chooser, self.uniform(chooser, rows, 1)
            chooser, uniform = map_tensors(lambda tensor: upload(tensor, hidden.device), plan)
            _extend(rows, self._choose(hidden, chooser, uniform))

    def _choose(self, hidden: Tensor, chooser: Chooser, uniform: Tensor) -> Tensor:
        logits = self.backbone.logits(hidden)
        return unless_not_finite(chooser.choose(logits, uniform[:, 0]), logits)


class NextTokenStepper(LastingStepper):
    """Autoregressive decoding: one token a pass, the first of them from the prefill."""

    is_left_to_right = True

    def prefill(self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int]) -> None:
        self.extend_by_one(*self.prefill_prompts(cache, rows, stops, yields_token=True))

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        for row in rows:
            row.count_pass("decode")
        inputs, chooser = self.lay_out_until(cache, rows, [len(row.tokens) for row in rows]), self.chooser(rows)
        _extend(rows, self.launch(self._next, inputs, torch.arange(len(rows)), chooser, self.uniform(chooser, rows, 1)))

    def _next(self, inputs: Pass, outputs: Tensor, chooser: Chooser, uniform: Tensor) -> Tensor:
        return self._choose(self.backbone(*inputs, outputs), chooser, uniform)


def _extend(rows: Sequence[Row], tokens: Tensor) -> None:
    for row, token in zip(rows, tokens.tolist(), strict=True):
        row.extend([token])
