"""One denoising step over each row's current block."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from lit_dlm.backbone.cache import KVCache, Segment, lay_out_segments
from lit_dlm.backbone.model import Backbone
from lit_dlm.decoding.row import Row
from lit_dlm.decoding.stepper import Stepper
from lit_dlm.methods.block_dlm.samplers import BlockSampler


class Denoiser(NamedTuple):
    """What decoding has to know of how the model was trained."""

    block_size: int
    mask_token_id: int
    token_shift: bool


@dataclass
class OpenBlock:
    start: int
    tokens: list[int | None]  # None is a mask. The mask's id will not do: it can occur in a prompt


class BlockStepper(Stepper):
    """A step reads the open block. The first step of a block also reads, and so caches, the block before it."""

    sampler: BlockSampler

    def __init__(self, backbone: Backbone, sampler: BlockSampler, denoiser: Denoiser) -> None:
        super().__init__(backbone, sampler)
        self.block_size = self.granularity = self.scratch = sampler.block_size or denoiser.block_size
        self.mask_token_id = denoiser.mask_token_id
        self.shift = int(denoiser.token_shift)

    def prefill_length(self, row: Row) -> int:
        return self._first_block_start(row)

    def reusable_length(self, row: Row) -> int:
        if self._first_block_start(row) % self.block_size:
            return row.prompt_length - row.prompt_length % self.block_size
        return row.cached

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        segments, outputs, cells, width = [], [], [], 0
        for index, row in enumerate(rows):
            block = self._open_block(row)
            segments.append(self._segment(row, block))
            masks = [column for column, token in enumerate(block.tokens) if token is None]
            outputs += [width + block.start - segments[-1].start + column - self.shift for column in masks]
            cells += [index * self.block_size + column for column in masks]
            width += len(segments[-1].token_ids)

        logits = self.backbone.logits(self.backbone(*lay_out_segments(cache, segments), torch.tensor(outputs)))
        logits[:, self.mask_token_id] = -torch.inf
        chosen = self.sampler.choose(logits, [rows[cell // self.block_size].generator for cell in cells])
        accepted = self._accept(logits, chosen, torch.tensor(cells, device=logits.device), len(rows))
        for cell, token in zip(cells, chosen.where(accepted, -1).tolist(), strict=True):
            if token >= 0:
                rows[cell // self.block_size].state.tokens[cell % self.block_size] = token

        for row in rows:
            row.count_pass("decode")
            # A token is final, and may end the row, once no mask remains to its left.
            row.extend(
                list(takewhile(lambda token: token is not None, row.state.tokens[len(row.tokens) - row.state.start :]))
            )

    def _accept(self, logits: Tensor, chosen: Tensor, cells: Tensor, rows: int) -> Tensor:
        """For each of the K masked positions, whether its chosen token stands."""
        probability = logits.softmax(-1).gather(-1, chosen[:, None])[:, 0]
        confidence = probability.new_full((rows * self.block_size,), -1).index_copy_(0, cells, probability)
        confidence = confidence.view(rows, self.block_size)
        return self.sampler.accept(confidence).scatter(-1, confidence.argmax(-1, keepdim=True), True).flatten()[cells]

    def _first_block_start(self, row: Row) -> int:
        tail = 0 if self.sampler.blocks_from_prompt_end else row.prompt_length % self.block_size
        return row.prompt_length - tail

    def _width(self, row: Row, start: int) -> int:
        return self.block_size

    def _open_block(self, row: Row) -> OpenBlock:
        if row.state is None or None not in row.state.tokens:
            start = self._first_block_start(row) if row.state is None else len(row.tokens)
            fixed = row.tokens[start:]
            row.state = OpenBlock(start, [*fixed, *[None] * (self._width(row, start) - len(fixed))])
        return row.state

    def _segment(self, row: Row, block: OpenBlock) -> Segment:
        # With a shift, the token before the block predicts its first, so it is read again.
        start = min(row.cached, max(0, block.start - self.shift))
        clean = row.tokens[start : block.start]
        row.cached = block.start
        ends = [block.start] * len(clean) + [block.start + self.block_size] * self.block_size
        return Segment(row.slot, start, clean + self._with_masks(block.tokens), ends)

    def _with_masks(self, tokens: Sequence[int | None]) -> list[int]:
        return [self.mask_token_id if token is None else token for token in tokens]


class CanvasStepper(BlockStepper):
    """For bidirectional attention: blocks fill in from the left, but every step reads the prompt and a whole canvas."""

    def __init__(self, backbone: Backbone, sampler: BlockSampler, denoiser: Denoiser, canvas: int) -> None:
        super().__init__(backbone, sampler, denoiser)
        self.canvas = canvas
        self.scratch += canvas

    def prefill_length(self, row: Row) -> int:
        return 0

    def reusable_length(self, row: Row) -> int:
        return 0

    def _first_block_start(self, row: Row) -> int:
        return row.prompt_length

    def _width(self, row: Row, start: int) -> int:
        return min(self.block_size, self._left_in_canvas(row, start))

    def _left_in_canvas(self, row: Row, start: int) -> int:
        return self.canvas - (start - row.prompt_length) % self.canvas

    def _segment(self, row: Row, block: OpenBlock) -> Segment:
        later = self._left_in_canvas(row, block.start) - len(block.tokens)
        token_ids = row.tokens[: block.start] + self._with_masks(block.tokens + [None] * later)
        return Segment(row.slot, 0, token_ids, [len(token_ids)] * len(token_ids))
