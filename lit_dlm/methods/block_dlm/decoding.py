"""One denoising step over each row's current block."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from lit_dlm.backbone.kv.cache import KVCache, Pass, Segment, lay_out_segments
from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.transfer import int_tensor
from lit_dlm.engine.row import NOT_FINITE, Row
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.stepping.choosing import Chooser
from lit_dlm.engine.stepping.lasting import LastingStepper
from lit_dlm.errors import require
from lit_dlm.methods.block_dlm.samplers import BlockSampler, ThresholdSampler


class DenoiserSettings(NamedTuple):
    """What decoding has to know of how the model was trained."""

    block_size: int
    mask_token_id: int
    token_shift: bool


@dataclass
class OpenBlock:
    start: int
    tokens: list[int | None]  # None is a mask. The mask's id will not do: it can occur in a prompt
    filled_at: dict[int, int] = field(default_factory=dict)  # the step, from 1, by position
    steps: int = 0


class BlockStepper(LastingStepper):
    """A step reads the open block. The first step of a block also reads, and so caches, the block before it."""

    sampler: BlockSampler
    row_settings = (*LastingStepper.row_settings, "threshold")

    def __init__(self, backbone: Backbone, sampler: BlockSampler, denoiser: DenoiserSettings) -> None:
        super().__init__(backbone, sampler)
        self.block_size = self.granularity = self.scratch = sampler.block_size or denoiser.block_size
        self.mask_token_id = denoiser.mask_token_id
        self.shift = int(denoiser.token_shift)
        self._steps, self._tokens = [0] * self.block_size, [0] * self.block_size

    def made_from(self) -> Any:
        return self.block_size, self.mask_token_id, self.shift

    def steps_by_position(self) -> dict[int, tuple[int, int]]:
        """Over the answers so far: the sum of the steps, from 1, at which a position was filled in, and its tokens."""
        return {position: (self._steps[position], count) for position, count in enumerate(self._tokens) if count}

    def prefill_length(self, row: Row) -> int:
        return self._first_block_start(row)

    def reusable_length(self, row: Row) -> int:
        if self._first_block_start(row) % self.block_size:
            return row.prompt_length - row.prompt_length % self.block_size
        return row.cached

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        segments, outputs, masked, width = [], [], [], 0
        for row in rows:
            block = self._open_block(row)
            segments.append(self._segment(row, block))
            first = width + block.start - segments[-1].start - self.shift
            masked.append([token is None for token in block.tokens] + [False] * (self.block_size - len(block.tokens)))
            outputs.append([(first + column) * is_mask for column, is_mask in enumerate(masked[-1])])
            width += len(segments[-1].token_ids)

        inputs, chooser = lay_out_segments(cache, segments), self.chooser(rows)
        rules = chooser, self.uniform(chooser, rows, self.block_size), self._thresholds(rows)
        accepted = self.launch(self._denoise, inputs, int_tensor(outputs), torch.from_numpy(np.array(masked)), *rules)
        for row, tokens in zip(rows, accepted.tolist(), strict=True):
            row.count_pass("decode")
            self._fill_in(row, row.state, tokens)

    def _fill_in(self, row: Row, block: OpenBlock, tokens: list[int]) -> None:
        if NOT_FINITE in tokens:
            row.extend([NOT_FINITE])
            return
        block.steps += 1
        for column, token in enumerate(tokens):
            if token >= 0:
                block.tokens[column], block.filled_at[column] = token, block.steps
        # A token is final, and may end the row, once no mask remains to its left.
        first_mask = [*block.tokens, None].index(None)
        row.extend(cast(list[int], block.tokens[len(row.tokens) - block.start : first_mask]))
        # A block that begins in the prompt would make its later positions look early.
        if block.start >= row.prompt_length and (row.finish_reason or first_mask == len(block.tokens)):
            for column in range(len(row.tokens) - block.start):
                self._steps[column] += block.filled_at.get(column, 0)
                self._tokens[column] += 1

    def ahead(self, row: Row) -> Sequence[int | None]:
        block = row.state
        if block is None or None not in block.tokens:
            block = self._next_block(row)
        return block.tokens[len(row.tokens) - block.start :]

    def _thresholds(self, rows: Sequence[Row]) -> Tensor | None:
        """[R, 1], or None for a rule that is the same for all rows."""
        if type(self.sampler) is not ThresholdSampler:
            return None
        return torch.from_numpy(np.array([[cast(ThresholdSampler, row.sampler).threshold] for row in rows], np.float32))

    def _denoise(
        self,
        inputs: Pass,
        outputs: Tensor,
        masked: Tensor,
        chooser: Chooser,
        uniform: Tensor,
        thresholds: Tensor | None,
    ) -> Tensor:
        """[R, B]: the tokens that this step fills in, and −1 elsewhere."""
        cells = masked if self.launch.may_read_values and isinstance(chooser, Sampler) else ...
        wanted = outputs[cells]
        logits = self.backbone.logits(self.backbone(*inputs, wanted.flatten()))
        by_probability = type(self.sampler).confidence_of is BlockSampler.confidence_of
        if self.mixes_settings and chooser.is_greedy and by_probability:
            chosen, probability = self.decoder.most_likely(logits, banned=self.mask_token_id)
        else:
            logits[:, self.mask_token_id] = -torch.inf
            chosen = chooser.choose(logits, uniform[cells].flatten())
            probability = self.sampler.confidence_of(logits, chosen)
        tokens, confidence = torch.zeros_like(outputs), torch.zeros_like(uniform)
        tokens[cells], confidence[cells] = chosen.view_as(wanted), probability.view_as(wanted)
        confidence = confidence.where(masked, -1)
        accepted = self.sampler.accept(confidence) if thresholds is None else confidence >= thresholds
        accepted = accepted.scatter(-1, confidence.argmax(-1, keepdim=True), True)
        return tokens.where(accepted & masked, -1).masked_fill(confidence.isnan(), NOT_FINITE)

    def _first_block_start(self, row: Row) -> int:
        tail = 0 if self.sampler.blocks_from_prompt_end else row.prompt_length % self.block_size
        return row.prompt_length - tail

    def _width(self, row: Row, start: int) -> int:
        return self.block_size

    def _open_block(self, row: Row) -> OpenBlock:
        if row.state is None or None not in row.state.tokens:
            row.state = self._next_block(row)
        return row.state

    def _next_block(self, row: Row) -> OpenBlock:
        start = self._first_block_start(row) if row.state is None else len(row.tokens)
        fixed = row.tokens[start:]
        return OpenBlock(start, [*fixed, *[None] * (self._width(row, start) - len(fixed))])

    def _segment(self, row: Row, block: OpenBlock) -> Segment:
        # With a shift, the token before the block predicts its first, so it is read again.
        start = min(row.cached, max(0, block.start - self.shift))
        clean = row.tokens[start : block.start]
        row.cached = block.start
        ends = [block.start] * len(clean) + [block.start + self.block_size] * self.block_size
        return Segment(row.slot, start, clean + self._with_masks(block.tokens), ends)

    def _with_masks(self, tokens: Sequence[int | None]) -> list[int]:
        return [self.mask_token_id if token is None else token for token in tokens]


class CausalBlockStepper(BlockStepper):
    """Final tokens attend causally, so their keys are an autoregressive model's, and blocks follow the prompt."""

    def __init__(self, backbone: Backbone, sampler: BlockSampler, denoiser: DenoiserSettings) -> None:
        super().__init__(backbone, sampler, denoiser)
        self.granularity = 1

    def reusable_length(self, row: Row) -> int:
        return row.cached

    def _first_block_start(self, row: Row) -> int:
        return row.prompt_length

    def _open_block(self, row: Row) -> OpenBlock:
        block = super()._open_block(row)
        if self.sampler.sliding and (final := len(row.tokens) - block.start):
            row.state = OpenBlock(len(row.tokens), [*block.tokens[final:], *[None] * final])
        return row.state

    def steps_by_position(self) -> dict[int, tuple[int, int]]:
        require(not self.sampler.sliding, "With sampler.sliding, a token has no one position in its block.")
        return super().steps_by_position()

    def _segment(self, row: Row, block: OpenBlock) -> Segment:
        segment = super()._segment(row, block)
        return segment._replace(ends=[*range(segment.start + 1, block.start + 1), *segment.ends[-self.block_size :]])


class WholePromptStepper(BlockStepper):
    """The prompt's tokens all see each other, so none of its keys is of use to a prompt that merely begins alike."""

    prefills_in_chunks = False

    def reusable_length(self, row: Row) -> int:
        return 0

    def lay_out_until(self, cache: KVCache, rows: Sequence[Row], stops: Sequence[int]) -> Pass:
        segments = []
        for row, stop in zip(rows, stops, strict=True):
            segments.append(Segment(row.slot, 0, row.tokens[:stop], [stop] * stop))
            row.cached = stop
        return lay_out_segments(cache, segments)

    def _first_block_start(self, row: Row) -> int:
        return row.prompt_length


class CanvasStepper(BlockStepper):
    """For bidirectional attention: blocks fill in from the left, but every step reads the prompt and a whole canvas."""

    def __init__(self, backbone: Backbone, sampler: BlockSampler, denoiser: DenoiserSettings, canvas: int) -> None:
        super().__init__(backbone, sampler, denoiser)
        self.canvas = canvas
        self.scratch += canvas

    def made_from(self) -> Any:
        return super().made_from(), self.canvas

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
