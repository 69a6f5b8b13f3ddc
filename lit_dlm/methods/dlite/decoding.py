"""One round of speculative decoding: draft, verify, commit."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_dlm.backbone.cache import KVCache, Segment, lay_out_segments
from lit_dlm.backbone.model import Backbone
from lit_dlm.decoding.row import Row
from lit_dlm.decoding.sampler import Sampler, draw
from lit_dlm.decoding.stepper import Stepper
from lit_dlm.decoding.verify import NO_DRAFT, verify
from lit_dlm.errors import require
from lit_dlm.methods.dlite.draft_length import AdaptiveLength
from lit_dlm.methods.dlite.history import HistoryCache
from lit_dlm.methods.dlite.network import DraftNetwork
from lit_dlm.methods.dlite.prompt_match import MatchIndex


@dataclass(frozen=True)
class DraftSampler(Sampler):
    """Speculative decoding. Greedy output is the target's own, and samples have the target's distribution.

    Args:
        draft_length: The most tokens to draft in a round. By default all that the drafter was trained for.
        adaptive: Choose each round's length from measured times and recent acceptance, down to none.
            A seed then no longer fixes a sample.
        prompt_match: When the last so many tokens have occurred before, draft what followed them. 0 is off.
    """

    draft_length: int | None = None
    adaptive: bool = False
    prompt_match: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.draft_length is None or self.draft_length >= 1, "sampler.draft_length must be at least 1.")
        require(self.prompt_match >= 0, f"prompt_match must be 0 (off) or more, not {self.prompt_match}.")


@dataclass
class RowState:
    features: Tensor  # [layers, H] of the token before the anchor
    matches: MatchIndex | None


class DraftStepper(Stepper):
    """A row's last token is its anchor: the target has produced it, and not yet read it."""

    sampler: DraftSampler

    def __init__(
        self, target: Backbone, sampler: DraftSampler, network: DraftNetwork, vocabulary: Tensor, frozen_head: Tensor
    ) -> None:
        super().__init__(target, sampler)
        trained = len(network.placeholders)
        self.longest = self.scratch = sampler.draft_length or trained
        require(self.longest <= trained, f"draft_length is {self.longest}, but the drafter was trained for {trained}.")
        self.network, self.vocabulary, self.frozen_head = network, vocabulary, frozen_head
        self.history = HistoryCache(network, target.attention_backend) if network.window else None
        self.adaptive = {source: AdaptiveLength(self.longest) for source in ("drafter", "prompt") if sampler.adaptive}

    def reuse(self, slot: int, common: int, prompt_length: int) -> int:
        return common if self.history is None else self.history.reuse(slot, common, prompt_length)

    def prefill(self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int]) -> None:
        segments, spans, outputs, width = [], [], list[int](), 0
        for row, stop in zip(rows, stops, strict=True):
            segments.append(Segment.block_causal(row.slot, row.cached, row.tokens[row.cached : stop]))
            # Features are wanted for the window, or for the last token alone.
            spans.append(range(max(row.cached, row.prompt_length - max(1, self.network.window)), stop))
            width += stop - row.cached
            outputs += range(width - len(spans[-1]), width)
        features = self._read(cache, segments, outputs)
        if self.history is not None:
            self.history.fit_to(cache)
            self.history.append([row.slot for row in rows], spans, features)
        for row, stop, own in zip(rows, stops, features.split([len(span) for span in spans]), strict=True):
            row.cached = stop
            row.count_pass("prefill", forward=stop == row.prompt_length)
            if stop == row.prompt_length:
                matches = MatchIndex(self.sampler.prompt_match) if self.sampler.prompt_match else None
                row.state = RowState(own[-1].clone(), matches)
                row.extend(self.sampler.choose(self.backbone.logits(own[-1:, -1]), [row.generator]).tolist())

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        started = time.perf_counter()
        matches = [row.state.matches and row.state.matches.continuation(row.tokens, self.longest) for row in rows]
        sources = ["prompt" if match else "drafter" for match in matches]
        lengths = {
            source: self.adaptive[source].choose(len(rows)) if self.adaptive else self.longest
            for source in set(sources)
        }
        copied = [match[: lengths["prompt"]] if match else None for match in matches]
        drafts, proposal = self._propose(rows, copied, lengths.get("drafter", 0))
        drafted = time.perf_counter()

        columns = 1 + max(map(len, drafts))
        segments, outputs, width = [], list[int](), 0
        for row, draft in zip(rows, drafts, strict=True):
            segments.append(Segment.block_causal(row.slot, row.cached, [row.tokens[-1], *draft]))
            outputs += [width + min(column, len(draft)) for column in range(columns)]
            width += 1 + len(draft)
        features = self._read(cache, segments, outputs).unflatten(0, (len(rows), columns))
        logits = self.backbone.logits(features[:, :, -1].flatten(0, 1)).unflatten(0, (len(rows), columns))
        padded = torch.tensor([draft + [NO_DRAFT] * (columns - 1 - len(draft)) for draft in drafts], dtype=torch.int64)
        committed = verify(self.sampler, logits, padded.to(logits.device), [row.generator for row in rows], proposal)
        verified = time.perf_counter()

        if self.history is not None:
            spans = [range(row.cached, row.cached + len(tokens)) for row, tokens in zip(rows, committed, strict=True)]
            kept = torch.cat([own[: len(span)] for own, span in zip(features, spans, strict=True)])
            self.history.append([row.slot for row in rows], spans, kept)
        draft_time = drafted - started + time.perf_counter() - verified
        for row, own, draft, source, tokens in zip(rows, features, drafts, sources, committed, strict=True):
            row.count_pass("verify")
            if draft and source == "drafter":
                row.count_pass("draft", forward=False)
            row.state.features = own[len(tokens) - 1]
            row.cached += len(tokens)
            row.commit_round(
                source if draft else "none", len(draft), tokens, draft_time=draft_time, verify_time=verified - drafted
            )
        for source in lengths.keys() & self.adaptive.keys():
            accepted = [len(tokens) - 1 for tokens, own in zip(committed, sources, strict=True) if own == source]
            self.adaptive[source].observe(len(rows), lengths[source], accepted, time.perf_counter() - started)

    def draft(self, rows: Sequence[Row], length: int) -> tuple[Tensor, Tensor | None]:
        """Tokens [R, length] and, when sampling, what they were drawn from, over the draft vocabulary."""
        network, head, device = self.network, self.network.head, self.backbone.device
        token = torch.tensor([row.tokens[-1] for row in rows], device=device)
        inputs = torch.stack([row.state.features for row in rows]), self.backbone.embed(token)
        if self.history is None:
            hidden = network(*inputs)
        else:
            anchors = torch.tensor([row.cached for row in rows])
            hidden = network(*inputs, anchors, self.history.attends([row.slot for row in rows], anchors, device))
        state, tokens, laws = hidden.new_zeros(len(rows), head.rank), [], []
        for column in hidden.unbind(1)[:length]:
            state, features = head.step(state, column, head.embed(token))
            logits = head.logits(features, self.frozen_head)
            if self.sampler.temperature:
                laws.append(self.sampler.probabilities(logits))
            token = self.vocabulary[draw(laws[-1], [row.generator for row in rows]) if laws else logits.argmax(-1)]
            tokens.append(token)
        return torch.stack(tokens, dim=1), torch.stack(laws, dim=1) if laws else None

    def _propose(
        self, rows: Sequence[Row], copied: list[list[int] | None], length: int
    ) -> tuple[list[list[int]], Tensor | None]:
        """Each row's draft, and the proposal for `verify`. A row that copies skips the drafter."""
        drafts = [copy or [] for copy in copied]
        asking = [index for index, copy in enumerate(copied) if length and copy is None]
        if not asking:
            return drafts, None
        tokens, laws = self.draft([rows[index] for index in asking], length)
        for index, draft in zip(asking, tokens.tolist(), strict=True):
            drafts[index] = draft
        if laws is None:
            return drafts, None
        proposal = laws.new_zeros(len(rows), max(map(len, drafts)), self.backbone.vocab_size)
        proposal[asking, :length] = laws.new_zeros(*laws.shape[:2], proposal.shape[2]).index_copy_(
            2, self.vocabulary, laws
        )
        for index, copy in enumerate(copied):
            if copy:
                proposal[index, range(len(copy)), copy] = 1
        return drafts, proposal

    def _read(self, cache: KVCache, segments: Sequence[Segment], outputs: list[int]) -> Tensor:
        wanted = torch.tensor(outputs, dtype=torch.int64)
        return self.backbone(*lay_out_segments(cache, segments), wanted, layers=self.network.taps.layers)
