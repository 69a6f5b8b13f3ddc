"""Self-speculation: a model's noisy stream drafts a block, and its causal stream verifies it."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from lit_dlm.backbone.kv.cache import KVCache, Pass, Segment, lay_out_segments
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.transfer import int_tensor
from lit_dlm.engine.row import Row, unless_not_finite
from lit_dlm.engine.stepping.choosing import Chooser
from lit_dlm.engine.stepping.lasting import LastingStepper
from lit_dlm.engine.stepping.stopwatch import Stopwatch
from lit_dlm.engine.stepping.verify import NO_DRAFT, read_verified, verify


class SelfSpeculativeStepper(LastingStepper):
    """Its output is a plain `Sampler`'s. A block's first token comes from the causal stream, and the rest is drafted.

    In two passes a round, the first reads the last final token and a block after it, and the second verifies. In one,
    a block follows that token and each draft, and the block after the last that stands has the next round's drafts.
    A subclass says what goes into a block, and how drafts come out of it.
    """

    block_size: int
    one_pass: bool
    is_left_to_right = True

    def set_blocks(self, size: int, *, one_pass: bool) -> None:
        """A subclass calls this as it is made."""
        self.block_size, self.one_pass, self.scratch = size, one_pass, size * (size + 1 if one_pass else 2)

    def block_noise(self, rows: Sequence[Row]) -> Tensor:
        """[R, ...] on the host: all that is random about a row's blocks in this round."""
        return torch.zeros(len(rows))

    @abstractmethod
    def block_inputs(self, noise: Tensor) -> Tensor:
        """[R, B, H]"""

    @abstractmethod
    def block_drafts(self, hidden: Tensor, noise: Tensor) -> Tensor:
        """A block's final states [R, B, H] → tokens [R, B]."""

    def drafting_layout(self, inputs: Pass) -> Layout:
        """Of a pass that has blocks, whose token ids are the negative ones."""
        return inputs.layout

    def prefill(self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int]) -> None:
        # The prompt's last token too, so that its state has the very bits that plain decoding gives it.
        for row, state in zip(*self.prefill_prompts(cache, rows, stops, yields_token=False), strict=True):
            row.state = state

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        stopwatch, states = Stopwatch(self.backbone.device), [row.state for row in rows]
        for row in rows:
            row.count_pass("decode")
        if self.one_pass:
            self._round_in_one_pass(cache, rows, stopwatch)
        else:
            plan = self._plan(cache, rows, [[]] * len(rows), 1)
            self.verify_blocks(cache, rows, *self.launch(self._draft, *plan, self.block_noise(rows)), states, stopwatch)

    def ahead(self, row: Row) -> Sequence[int | None]:
        return row.state if isinstance(row.state, list) else [None] * self.block_size

    def verify_blocks(
        self,
        cache: KVCache,
        rows: Sequence[Row],
        drafts: Tensor,
        last_clean: Tensor,
        prefilled: Sequence[Tensor | None],
        stopwatch: Stopwatch,
    ) -> None:
        """The second of two passes. `last_clean` [R, H] predicts the first of `drafts` [R, B], unless a prefill did."""
        size = drafts.shape[1]
        for index, (row, state) in enumerate(zip(rows, prefilled, strict=True)):
            if state is not None:
                last_clean[index], row.state = state, None
        stopwatch.mark()
        segments = [
            Segment.block_causal(row.slot, row.cached, Pass.places(i * size, size)) for i, row in enumerate(rows)
        ]
        inputs, outputs = lay_out_segments(cache, segments), torch.arange(drafts.numel()).view_as(drafts)
        chooser = self.chooser(rows)
        uniform = self.uniform(chooser, rows, 1 + size)
        verified = self.launch(self._verify, inputs, outputs, drafts, last_clean, chooser, uniform)
        stopwatch.mark()
        committed, (draft_time, verify_time) = read_verified(verified), stopwatch.laps()
        for row, tokens in zip(rows, committed, strict=True):
            row.count_pass("verify")
            row.cached += len(tokens) - 1
            row.commit_round("self", size - 1, tokens, draft_time=draft_time, verify_time=verify_time, given=1)

    def _round_in_one_pass(self, cache: KVCache, rows: Sequence[Row], stopwatch: Stopwatch) -> None:
        """`row.state` is the prefill's last state in the first round, which has no drafts, and then the drafts."""
        size, backbone = self.block_size, self.backbone
        blank = torch.zeros(backbone.token_embeddings.shape[1], dtype=backbone.dtype, device=backbone.device)
        drafts = [row.state if isinstance(row.state, list) else [] for row in rows]
        is_first = torch.tensor([isinstance(row.state, Tensor) for row in rows])
        prefilled = torch.stack([row.state if isinstance(row.state, Tensor) else blank for row in rows])
        padded = int_tensor([own + [NO_DRAFT] * (size - len(own)) for own in drafts])
        plan, noise, chooser = self._plan(cache, rows, drafts, size), self.block_noise(rows), self.chooser(rows)
        rules = chooser, self.uniform(chooser, rows, size)
        found = self.launch(self._verify_and_draft, *plan, noise, padded, is_first, prefilled, *rules)
        stopwatch.mark()
        results, [seconds] = found.tolist(), stopwatch.laps()
        for row, own, (verified, block) in zip(rows, drafts, results, strict=True):
            tokens = [token for token in verified if token != NO_DRAFT]
            row.cached, row.state = row.cached + len(tokens) - 1, block[1:]
            row.commit_round("self", len(own), tokens, draft_time=0.0, verify_time=seconds)

    def _plan(
        self, cache: KVCache, rows: Sequence[Row], drafts: Sequence[list[int]], count: int
    ) -> tuple[Pass, Tensor]:
        """A block after each row's text and after each of its drafts. Their keys go behind the drafts', never to stay.

        The outputs are [R, count, 1 + B]: the token before a block, and the block. A row with fewer repeats its last.
        """
        queries: list[tuple[int, ...]] = []  # token, write index, position, second position, the two ranges
        size, outputs, widths = self.block_size, [], []
        for index, (row, own) in enumerate(zip(rows, drafts, strict=True)):
            end, first, places = len(row.tokens), len(queries), Pass.places(index * size, size)
            clean = enumerate(row.tokens[row.cached :] + own, row.cached)
            queries += [(token, at, at, 0, 0, at + 1, 0, 0) for at, token in clean]
            row.cached, last_final, blocks = end, max(first, len(queries) - len(own) - 1), []
            for seen in range(len(own) + 1):
                start, stored = end + seen, end + len(own) + seen * size
                blocks.append([last_final + seen, *range(len(queries), len(queries) + size)])
                ranges = 0, start, stored, stored + size
                queries += [(place, stored + i, start + i, start, *ranges) for i, place in enumerate(places)]
            outputs += blocks + blocks[-1:] * (count - len(blocks))
            widths.append(len(queries) - first)
        table, slots = int_tensor(queries), [row.slot for row in rows]
        layout = cache.lay_out(Layout(table[:, 2], table[:, 4:], table[:, 3]), table[:, 1], slots, widths)
        return Pass(table[:, 0], layout), int_tensor(outputs).view(len(rows), count, -1)

    def _read(self, inputs: Pass, outputs: Tensor, noise: Tensor) -> Tensor:
        backbone, blocks = self.backbone, self.block_inputs(noise).flatten(0, 1)
        embeddings = inputs.fill(backbone.embed(inputs.token_ids.clamp(min=0)), blocks.to(backbone.dtype))
        return backbone(embeddings, self.drafting_layout(inputs), outputs.flatten()).unflatten(0, outputs.shape)

    def _draft(self, inputs: Pass, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self._read(inputs, outputs, noise)[:, 0]
        return self.block_drafts(hidden[:, 1:], noise), hidden[:, 0]

    def _verify(
        self, inputs: Pass, outputs: Tensor, drafts: Tensor, last_clean: Tensor, chooser: Chooser, uniform: Tensor
    ) -> Tensor:
        backbone = self.backbone
        first = chooser.choose(first_logits := backbone.logits(last_clean), uniform[:, 0])[:, None]
        token_ids = inputs.fill(inputs.token_ids, torch.cat([first, drafts[:, 1:]], dim=1).flatten())
        logits = backbone.logits(backbone(token_ids, inputs.layout, outputs.flatten())).unflatten(0, outputs.shape)
        first = unless_not_finite(first, first_logits[:, None])
        return torch.cat([first, verify(chooser, logits, drafts[:, 1:], uniform[:, 1:])], dim=1)

    def _verify_and_draft(
        self,
        inputs: Pass,
        outputs: Tensor,
        noise: Tensor,
        drafts: Tensor,
        is_first: Tensor,
        prefilled: Tensor,
        chooser: Chooser,
        uniform: Tensor,
    ) -> Tensor:
        """[R, 2, B]: what `verify` gives, and the block after the last draft that stands."""
        hidden = self._read(inputs, outputs, noise)
        clean = torch.where(is_first[:, None, None], prefilled[:, None], hidden[:, :, 0])
        logits = self.backbone.logits(clean.flatten(0, 1)).unflatten(0, drafts.shape)
        verified = verify(chooser, logits, drafts[:, :-1], uniform)
        standing = (verified != NO_DRAFT).sum(1) - 1
        block = hidden[torch.arange(len(hidden), device=hidden.device), standing, 1:]
        return torch.stack([verified, self.block_drafts(block, noise)], dim=1)
