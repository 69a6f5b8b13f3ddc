"""One round of speculative decoding: draft, verify, commit."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lit_dlm.backbone.cache import KVCache, Pass, Segment, lay_out_segments
from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.transfer import upload
from lit_dlm.decoding.row import Row
from lit_dlm.decoding.sampler import Sampler, draw
from lit_dlm.decoding.stepper import Stepper
from lit_dlm.decoding.stopwatch import Stopwatch
from lit_dlm.decoding.verify import NO_DRAFT, read_verified, verify
from lit_dlm.errors import require
from lit_dlm.methods.dlite.draft_length import AdaptiveLength
from lit_dlm.methods.dlite.history import HistoryCache
from lit_dlm.methods.dlite.network import DraftNetwork, History
from lit_dlm.methods.dlite.prompt_match import MatchIndex

TO_DRAFT = -2  # a token that the drafter has yet to give


@dataclass(frozen=True)
class DraftSampler(Sampler):
    """Speculative decoding. Greedy output is the target's own, and samples have the target's distribution.

    Args:
        draft_length: The most tokens to draft in a round. By default all that the drafter was trained for.
        adaptive: Choose each round's length from measured times and recent acceptance, down to none.
            A seed then no longer fixes a sample.
        prompt_match: When the last so many tokens have occurred before, draft what followed them. 0 is off.
        history: W, the positions before the anchor that the drafter sees, or `all`. By default as in training.
    """

    draft_length: int | None = None
    adaptive: bool = False
    prompt_match: int = 0
    history: History | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.draft_length is None or self.draft_length >= 1, "sampler.draft_length must be at least 1.")
        require(self.prompt_match >= 0, f"prompt_match must be 0 (off) or more, not {self.prompt_match}.")
        require(
            self.history in (None, "all") or (isinstance(self.history, int) and self.history >= 0),
            f"sampler.history must be 0 or more, or all, not {self.history}.",
        )


@dataclass
class RowState:
    features: Tensor  # [layers, H] of the token before the anchor
    matches: MatchIndex | None


class Plan(NamedTuple):
    """One row's draft."""

    source: str
    tokens: list[int]


class DraftStepper(Stepper):
    """A row's last token is its anchor: the target has produced it, and not yet read it."""

    sampler: DraftSampler
    counts_drafts = True

    def __init__(
        self, target: Backbone, sampler: DraftSampler, network: DraftNetwork, vocabulary: Tensor, frozen_head: Tensor
    ) -> None:
        super().__init__(target, sampler)
        trained = len(network.placeholders)
        self.longest = self.scratch = sampler.draft_length or trained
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
        self.history = HistoryCache(network, self.window, target.attention_backend) if self.window else None
        self.adaptive = {source: AdaptiveLength(self.longest) for source in ("drafter", "prompt") if sampler.adaptive}

    def reuse(self, slot: int, common: int, prompt_length: int) -> int:
        return common if self.history is None else self.history.reuse(slot, common, prompt_length)

    def prefill(self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int]) -> None:
        segments, spans, outputs, width = [], [], list[int](), 0
        for row, stop in zip(rows, stops, strict=True):
            segments.append(Segment.block_causal(row.slot, row.cached, row.tokens[row.cached : stop]))
            # Features are wanted for the window, or for the last token alone.
            spans.append(range(max(row.cached, row.prompt_length - max(1, self.window)), stop))
            width += stop - row.cached
            outputs += range(width - len(spans[-1]), width)
        wanted = torch.tensor(outputs, dtype=torch.int64)
        features = self.backbone(*lay_out_segments(cache, segments), wanted, layers=self.network.taps.layers)
        if self.history is not None:
            self.history.fit_to(cache)
            self.history.append([row.slot for row in rows], spans, features)
        ready = []
        for row, stop, own in zip(rows, stops, features.split([len(span) for span in spans]), strict=True):
            row.cached = stop
            row.count_pass("prefill", forward=stop == row.prompt_length)
            if stop == row.prompt_length:
                matches = MatchIndex(self.sampler.prompt_match) if self.sampler.prompt_match else None
                row.state = RowState(own[-1].clone(), matches)
                ready.append(row)
        if ready:
            logits = self.backbone.logits(torch.stack([row.state.features[-1] for row in ready]))
            uniform = upload(self.sampler.uniform([row.generator for row in ready], 1), logits.device)
            for row, token in zip(ready, self.sampler.choose(logits, uniform[:, 0]).tolist(), strict=True):
                row.extend([token])

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        started, stopwatch = time.perf_counter(), Stopwatch(self.backbone.device)
        plans, lengths = self._plan(rows)
        count = self.longest if self.launch.static else max(len(plan.tokens) for plan in plans)
        given = torch.tensor(
            [plan.tokens + [NO_DRAFT] * (count - len(plan.tokens)) for plan in plans], dtype=torch.int64
        )
        uniform = self.sampler.uniform([row.generator for row in rows], 2 * self.longest + 1)
        drafts, laws = self.draft(rows, uniform[:, :count]) if lengths.get("drafter") else (given, None)
        stopwatch.mark()

        segments, outputs, width = [], [], 0
        for index, (row, plan) in enumerate(zip(rows, plans, strict=True)):
            places = Pass.places(index * count, len(plan.tokens))
            segments.append(Segment.block_causal(row.slot, row.cached, [row.tokens[-1], *places]))
            outputs.append([width + min(column, len(places)) for column in range(1 + count)])
            width += 1 + len(places)
        inputs = lay_out_segments(cache, segments), torch.tensor(outputs)
        verified, features = self.launch(self._verify, *inputs, given, drafts, laws, uniform[:, self.longest :])
        stopwatch.mark()
        committed = read_verified(verified)
        self._commit(rows, plans, committed, features, *stopwatch.laps())

        for source in lengths.keys() & self.adaptive.keys():
            accepted = [len(tokens) - 1 for tokens, plan in zip(committed, plans, strict=True) if plan.source == source]
            self.adaptive[source].observe(len(rows), lengths[source], accepted, time.perf_counter() - started)

    def draft(self, rows: Sequence[Row], uniform: Tensor) -> tuple[Tensor, Tensor | None]:
        """Tokens in the shape of `uniform` and, when sampling, what they were drawn from, over the draft vocabulary."""
        features, anchors = torch.stack([row.state.features for row in rows]), [row.tokens[-1] for row in rows]
        history = self.history and self.history.plan([row.slot for row in rows], [row.cached for row in rows])
        return self.launch(self._draft, features, torch.tensor(anchors), history, uniform)

    def _plan(self, rows: Sequence[Row]) -> tuple[list[Plan], dict[str, int]]:
        """Each row's draft, and the length that each source in use was given."""
        matches = [row.state.matches and row.state.matches.continuation(row.tokens, self.longest) for row in rows]
        plans = [Plan("prompt", match) if match else Plan("drafter", [TO_DRAFT] * self.longest) for match in matches]
        lengths = {
            source: self.adaptive[source].choose(len(rows)) if self.adaptive else self.longest
            for source in {plan.source for plan in plans}
        }
        return [Plan(source, tokens[: lengths[source]]) for source, tokens in plans], lengths

    def _draft(
        self, features: Tensor, token: Tensor, history: Tensor | None, uniform: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        network, head = self.network, self.network.head
        if self.history is None or history is None:
            hidden = network(features, self.backbone.embed(token))
        else:
            attends = self.history.attends(history, may_read_values=self.launch.may_read_values)
            hidden = network(features, self.backbone.embed(token), history[:, 1], attends)
        state, tokens, laws = hidden.new_zeros(len(token), head.rank), [], []
        for index in range(uniform.shape[1]):
            state, found = head.step(state, hidden[:, index], head.embed(token))
            logits = head.logits(found, self.frozen_head)
            if self.sampler.temperature:
                laws.append(self.sampler.probabilities(logits))
            token = self.vocabulary[draw(laws[-1], uniform[:, index]) if laws else logits.argmax(-1)]
            tokens.append(token)
        return torch.stack(tokens, dim=1), torch.stack(laws, dim=1) if laws else None

    def _verify(
        self, inputs: Pass, outputs: Tensor, given: Tensor, drafted: Tensor, laws: Tensor | None, uniform: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What `verify` gives, and the target's features [R, K + 1, layers, H]."""
        target, drafts, proposal = self.backbone, drafted.where(given == TO_DRAFT, given), None
        token_ids = inputs.fill(inputs.token_ids, drafts.flatten()) if drafts.numel() else inputs.token_ids
        features = target(token_ids, inputs.layout, outputs.flatten(), layers=self.network.taps.layers)
        logits = target.logits(features[:, -1]).unflatten(0, outputs.shape)
        if laws is not None:
            nothing = laws.new_zeros(*drafts.shape, target.vocab_size)
            copied = nothing.scatter(-1, drafts.clamp(min=0)[..., None], 1)
            proposal = nothing.index_copy(2, self.vocabulary, laws).where((given == TO_DRAFT)[..., None], copied)
        return verify(self.sampler, logits, drafts, uniform, proposal), features.unflatten(0, outputs.shape)

    def _commit(
        self,
        rows: Sequence[Row],
        plans: Sequence[Plan],
        committed: Sequence[list[int]],
        features: Tensor,
        draft_time: float,
        verify_time: float,
    ) -> None:
        if self.history is not None:
            started = time.perf_counter()
            spans = [range(row.cached, row.cached + len(tokens)) for row, tokens in zip(rows, committed, strict=True)]
            kept = torch.cat([own[: len(span)] for own, span in zip(features, spans, strict=True)])
            self.history.append([row.slot for row in rows], spans, kept)
            draft_time += time.perf_counter() - started
        for row, own, (source, draft), tokens in zip(rows, features, plans, committed, strict=True):
            row.count_pass("verify")
            if draft and source == "drafter":
                row.count_pass("draft", forward=False)
            row.state.features = own[len(tokens) - 1]
            row.cached += len(tokens)
            row.commit_round(
                source if draft else "none", len(draft), tokens, draft_time=draft_time, verify_time=verify_time
            )
