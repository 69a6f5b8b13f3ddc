"""One round of speculative decoding: draft a chain, verify, commit."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_dlm.backbone.decoders import Decoder
from lit_dlm.backbone.kv.cache import KVCache, Pass, Segment, lay_out_segments
from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.transfer import int_tensor
from lit_dlm.engine.row import Row
from lit_dlm.engine.sampler import draw_tokens
from lit_dlm.engine.stepping.choosing import Chooser
from lit_dlm.engine.stepping.lasting import LastingStepper
from lit_dlm.engine.stepping.stopwatch import Stopwatch
from lit_dlm.engine.stepping.verify import NO_DRAFT, read_verified, verify
from lit_dlm.errors import require
from lit_dlm.methods.dlite.decoding.draft_length import AdaptiveLength
from lit_dlm.methods.dlite.decoding.prompt_match import MatchIndex
from lit_dlm.methods.dlite.decoding.sampler import DraftSampler
from lit_dlm.methods.dlite.history import HistoryPlan, PagedHistory
from lit_dlm.methods.dlite.network import DraftNetwork

TO_DRAFT = -2  # a token that the drafter has yet to give


@dataclass
class RowState:
    features: Tensor  # [layers, H] of the token before the anchor
    matches: MatchIndex | None


class Plan(NamedTuple):
    """One row's draft."""

    source: str
    tokens: list[int]


class DraftStepper(LastingStepper):
    """A row's last token is its anchor: the target has produced it, and not yet read it."""

    sampler: DraftSampler
    counts_drafts = is_left_to_right = True
    row_state = RowState

    def __init__(
        self, target: Backbone, sampler: DraftSampler, network: DraftNetwork, vocabulary: Tensor, frozen_head: Tensor
    ) -> None:
        super().__init__(target, sampler)
        trained = network.draft_length
        self.longest = sampler.draft_length or trained
        require(self.longest <= trained, f"draft_length is {self.longest}, but the drafter was trained for {trained}.")
        self.network, self.vocabulary, self.frozen_head = network, vocabulary, frozen_head
        window = network.window if sampler.history is None else sampler.history
        self.window = target.context_length if window == "all" else window
        require(
            network.history_weights() or not self.window,
            f"sampler.history is {window}, but the drafter was trained without history: train one with model.history.",
        )
        require(
            network.slot_count or self.window,
            "With composition none and sampler.history 0, the drafter would see nothing.",
        )
        self.history = PagedHistory(network, self.window, target.attention_backend) if self.window else None
        self.scratch = max(self.longest, self.history.own if self.history else 0)
        self.adaptive = {source: AdaptiveLength(self.longest) for source in ("drafter", "prompt") if sampler.adaptive}

    def made_from(self) -> Any:
        return self.network, self.window

    def use(self, decoder: Decoder, cache: PagedCache) -> None:
        super().use(decoder, cache)
        self.network, self.cache = decoder.speed_up(self.network), cache
        if self.history:
            self.history.network, cache.clears_pages = self.network, True

    def prefill(self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int]) -> None:
        ends = list(accumulate(stop - row.cached for row, stop in zip(rows, stops, strict=True)))
        token_ids, layout = self.lay_out_until(cache, rows, stops)
        # A later request may start anywhere in these pages, so history is kept for every token.
        wanted = torch.arange(ends[-1]) if self.history else int_tensor(ends) - 1
        features = self.backbone(token_ids, layout, wanted, layers=self.network.taps.layers)
        if self.history:
            self.history.store(self.cache, layout, wanted, features)
        ready = []
        for index, (row, end) in enumerate(zip(rows, ends, strict=True)):
            row.count_pass("prefill", forward=row.cached == row.prompt_length)
            if row.cached == row.prompt_length:
                matches = MatchIndex(self.sampler.prompt_match) if self.sampler.prompt_match else None
                row.state = self.row_state(features[end - 1 if self.history else index].clone(), matches)
                ready.append(row)
        if ready:
            self.extend_by_one(ready, torch.stack([row.state.features[-1] for row in ready]))

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        started, stopwatch = time.perf_counter(), Stopwatch(self.backbone.device)
        plans, lengths = self._plan(rows)
        count = self.longest if self.launch.static else max(len(plan.tokens) for plan in plans)
        given = int_tensor([plan.tokens + [NO_DRAFT] * (count - len(plan.tokens)) for plan in plans])
        chooser = self.chooser(rows)
        uniform = self.uniform(chooser, rows, 2 * self.longest + 1)
        drafts, proposals = self.draft(rows, uniform[:, :count]) if lengths.get("drafter") else (given, None)
        stopwatch.mark()

        segments, outputs, width = [], [], 0
        for index, (row, plan) in enumerate(zip(rows, plans, strict=True)):
            places = Pass.places(index * count, len(plan.tokens))
            segments.append(Segment.block_causal(row.slot, row.cached, [row.tokens[-1], *places]))
            outputs.append([width + min(column, len(places)) for column in range(1 + count)])
            width += 1 + len(places)
        inputs = lay_out_segments(cache, segments), int_tensor(outputs), given, drafts, proposals
        verified, features = self.launch(self._verify, *inputs, chooser, uniform[:, self.longest :])
        stopwatch.mark()
        committed = read_verified(verified)
        self._commit(rows, plans, committed, features, *stopwatch.laps())

        for source in lengths.keys() & self.adaptive.keys():
            accepted = [len(tokens) - 1 for tokens, plan in zip(committed, plans, strict=True) if plan.source == source]
            self.adaptive[source].observe(len(rows), lengths[source], accepted, time.perf_counter() - started)

    def draft(self, rows: Sequence[Row], uniform: Tensor) -> tuple[Tensor, Tensor | None]:
        """Tokens in the shape of `uniform` and, when sampling, what they were drawn from, over the draft vocabulary."""
        return self.launch(self._draft, *self.draft_inputs(rows), self.chooser(rows), uniform)

    def draft_inputs(self, rows: Sequence[Row]) -> tuple[Tensor, Tensor, HistoryPlan | None]:
        features, anchors = torch.stack([row.state.features for row in rows]), [row.tokens[-1] for row in rows]
        history = self.history.plan(self.cache, rows, static=self.launch.static) if self.history else None
        return features, int_tensor(anchors), history

    def draft_states(self, features: Tensor, anchor: Tensor, history: HistoryPlan | None) -> Tensor:
        """[R, K, width]"""
        if self.history is None or history is None:
            return self.network(features, self.backbone.embed(anchor))
        attends = self.history.attends(self.cache, history)
        return self.network(features, self.backbone.embed(anchor), history.anchors, attends)

    def read(self, inputs: Pass, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The target's features [R, n, layers, H] and logits [R, n, V] at the places `outputs` [R, n] of a pass."""
        features = self.backbone(*inputs, outputs.flatten(), layers=self.network.taps.layers)
        if self.history:  # of all the drafts: the next round writes over those that are rejected
            self.history.store(self.cache, inputs.layout, outputs.flatten(), features)
        return features.unflatten(0, outputs.shape), self.backbone.logits(features[:, -1]).unflatten(0, outputs.shape)

    def _plan(self, rows: Sequence[Row]) -> tuple[list[Plan], dict[str, int]]:
        """Each row's draft, and the length that each source in use was given."""
        matches = [row.state.matches and row.state.matches.continuation(row.tokens, self.longest) for row in rows]
        plans = [Plan("prompt", match) if match else Plan("drafter", [TO_DRAFT] * self.longest) for match in matches]
        adapts = self.adaptive and not any(row.sampler.temperature and row.sampler.seed is not None for row in rows)
        lengths = {
            source: self.adaptive[source].choose(len(rows)) if adapts else self.longest
            for source in {plan.source for plan in plans}
        }
        return [Plan(source, tokens[: lengths[source]]) for source, tokens in plans], lengths

    def _draft(
        self, features: Tensor, token: Tensor, history: HistoryPlan | None, chooser: Chooser, uniform: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        hidden, head = self.draft_states(features, token, history), self.network.head
        state, tokens, proposals = hidden.new_zeros(len(token), head.rank), [], []
        for index in range(uniform.shape[1]):
            state, found = head.step(state, hidden[:, index], head.embed(token))
            logits = head.logits(found, self.frozen_head)
            if not chooser.is_greedy:
                proposals.append(chooser.probabilities(logits))
            token = self.vocabulary[draw_tokens(proposals[-1], uniform[:, index]) if proposals else logits.argmax(-1)]
            tokens.append(token)
        return torch.stack(tokens, dim=1), torch.stack(proposals, dim=1) if proposals else None

    def _verify(
        self,
        inputs: Pass,
        outputs: Tensor,
        given: Tensor,
        drafted: Tensor,
        proposals: Tensor | None,
        chooser: Chooser,
        uniform: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """What `verify` gives, and the target's features [R, K + 1, layers, H]."""
        target, drafts, proposal = self.backbone, drafted.where(given == TO_DRAFT, given), None
        token_ids = inputs.fill(inputs.token_ids, drafts.flatten()) if drafts.numel() else inputs.token_ids
        features, logits = self.read(Pass(token_ids, inputs.layout), outputs)
        if proposals is not None:
            nothing = proposals.new_zeros(*drafts.shape, target.vocab_size)
            copied = nothing.scatter(-1, drafts.clamp(min=0)[..., None], 1)
            proposal = nothing.index_copy(2, self.vocabulary, proposals).where((given == TO_DRAFT)[..., None], copied)
        return verify(chooser, logits, drafts, uniform, proposal), features

    def _commit(
        self,
        rows: Sequence[Row],
        plans: Sequence[Plan],
        committed: Sequence[list[int]],
        features: Tensor,
        draft_time: float,
        verify_time: float,
    ) -> None:
        for row, own, (source, draft), tokens in zip(rows, features, plans, committed, strict=True):
            row.count_pass("verify")
            if draft and source == "drafter":
                row.count_pass("draft", forward=False)
            row.state.features = own[len(tokens) - 1]
            row.cached += len(tokens)
            row.commit_round(
                source if draft else "none", len(draft), tokens, draft_time=draft_time, verify_time=verify_time
            )
