# mypy: allow-untyped-defs, allow-incomplete-defs
"""Matmuls of a few tokens, which are bound by reading the weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from lit_dlm_kernels.decoder.launching import aligned, launch_settings, let_next_start, prefetch, wait
from lit_dlm_kernels.decoder.options import Options
from lit_dlm_kernels.decoder.tiles import MatmulShape, Tiles, choose_tiles, stages_that_fit, token_tile
from lit_dlm_kernels.sizes import cdiv


@dataclass
class Matrices:
    """Up to three weights that are multiplied in one launch. Their outputs lie side by side."""

    weights: Sequence[Tensor]  # each [outputs, inputs], contiguous
    scales: Tensor | None  # [all outputs] if the weights are int8
    bias: Tensor | None  # [all outputs]
    shape: MatmulShape
    tiles: Tiles

    @classmethod
    def of(
        cls,
        weights: Sequence[Tensor],
        options: Options,
        *,
        scales: Tensor | None = None,
        bias: Tensor | None = None,
        gated: bool = False,
    ) -> "Matrices":
        first = weights[0]
        shape = MatmulShape(tuple(map(len, weights)), first.shape[1], gated, first.element_size())
        return cls(weights, scales, bias, shape, choose_tiles(shape, first.device, options.tile_table))

    @property
    def splits(self) -> int:
        return cdiv(self.shape.inputs, self.tiles.share(self.shape.inputs))

    def empty_output(self, x: Tensor, spare_parts: int = 0) -> Tensor:
        """[splits, tokens, all outputs] in fp32, or if gated [1, tokens, outputs] in the dtype of x."""
        if self.shape.gated:
            return x.new_empty(1, len(x), self.shape.outputs[0])
        return x.new_empty(self.splits + spare_parts, len(x), sum(self.shape.outputs), dtype=torch.float32)


def multiply(x: Tensor, matrices: Matrices, out: Tensor, options: Options, first_part: int = 0) -> Tensor:
    """Write x Wᵀ + bias to `out`, as one part for each split of the inputs. The next kernel adds the parts up.

    x is [tokens, inputs], or [tokens, matrices · inputs] to give each matrix an input of its own.
    """
    shape, tiles, tokens = matrices.shape, matrices.tiles, len(x)
    weights, outputs = [*matrices.weights, None, None][:3], [*shape.outputs, 0, 0][:3]
    grid = cdiv(tokens, token_tile(tokens)), shape.out_tiles(tiles.out_tile), matrices.splits
    matmul[grid](
        aligned(x), *weights, matrices.scales, matrices.bias, out, tokens,
        *outputs, shape.inputs, x.shape[1], tiles.share(shape.inputs), first_part,
        token_tile(tokens), tiles.out_tile, tiles.in_tile, shape.gated, options.prefetch * options.overlap,
        num_warps=tiles.out_tile // 16, num_stages=stages_that_fit(shape, tiles, tokens, x.device),
        **launch_settings(options),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def matmul(
    X, W0, W1, W2, Scales, Bias, Out, tokens,
    OUTPUTS0: tl.constexpr, OUTPUTS1: tl.constexpr, OUTPUTS2: tl.constexpr, INPUTS: tl.constexpr,
    X_WIDTH: tl.constexpr, SHARE: tl.constexpr, FIRST_PART: tl.constexpr,
    TOKEN_TILE: tl.constexpr, OUT_TILE: tl.constexpr, IN_TILE: tl.constexpr,
    GATED: tl.constexpr, PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One program for each tile of tokens, tile of outputs and split. GATED gives silu(X W0ᵀ) · X W1ᵀ, unsplit.

    The weights are the left operand, so that wgmma's 64 rows are full however few the tokens.
    """
    tile, split = tl.program_id(1), tl.program_id(2)
    W, outputs, first_output, first_input = W0, OUTPUTS0, 0, 0
    if OUTPUTS1 > 0 and not GATED:
        tiles0: tl.constexpr = (OUTPUTS0 + OUT_TILE - 1) // OUT_TILE
        tiles1: tl.constexpr = (OUTPUTS1 + OUT_TILE - 1) // OUT_TILE
        second, third = tile >= tiles0, tile >= tiles0 + tiles1
        W, outputs = tl.where(second, W1, W), tl.where(second, OUTPUTS1, outputs)
        if OUTPUTS2 > 0:
            W, outputs = tl.where(third, W2, W), tl.where(third, OUTPUTS2, outputs)
        first_output = second.to(tl.int32) * OUTPUTS0 + third.to(tl.int32) * OUTPUTS1
        tile -= second.to(tl.int32) * tiles0 + third.to(tl.int32) * tiles1
        if X_WIDTH > INPUTS:
            first_input = (second.to(tl.int32) + third.to(tl.int32)) * INPUTS
    output = tile * OUT_TILE + tl.arange(0, OUT_TILE)
    # Past the end the last row is read again, which takes no mask in the loop.
    row = tl.minimum(output, outputs - 1)
    row_starts = row.to(tl.int64)[:, None] * INPUTS
    if PREFETCH > 0:
        lines = split * SHARE + tl.arange(0, PREFETCH) * (1024 // W0.dtype.element_ty.primitive_bitwidth)
        prefetch(W + row_starts + tl.minimum(lines, INPUTS - 1)[None, :])
        if GATED:
            prefetch(W1 + row_starts + tl.minimum(lines, INPUTS - 1)[None, :])
    wait(OVERLAP)

    token = (tl.program_id(0) * TOKEN_TILE + tl.arange(0, TOKEN_TILE))[None, :]
    x_rows = X + token.to(tl.int64) * X_WIDTH + first_input
    total = tl.zeros([OUT_TILE, TOKEN_TILE], tl.float32)
    up = tl.zeros([OUT_TILE, TOKEN_TILE], tl.float32)
    for step in range(0, SHARE, IN_TILE):
        column = tl.multiple_of(split * SHARE + step, IN_TILE) + tl.arange(0, IN_TILE)
        if INPUTS % SHARE == 0:
            x = tl.load(x_rows + column[:, None], token < tokens, other=0.0)
        else:
            x = tl.load(x_rows + column[:, None], (token < tokens) & (column[:, None] < INPUTS), other=0.0)
        total = tl.dot(_load_weights(W + row_starts, column, INPUTS, SHARE).to(x.dtype), x, total)
        if GATED:
            up = tl.dot(_load_weights(W1 + row_starts, column, INPUTS, SHARE).to(x.dtype), x, up)
    let_next_start(OVERLAP)

    total = _scale_and_shift(total, Scales, Bias, first_output + row, split)
    if GATED:
        total = total * tl.sigmoid(total) * _scale_and_shift(up, Scales, Bias, OUTPUTS0 + row, split)
    width: tl.constexpr = OUTPUTS0 if GATED else OUTPUTS0 + OUTPUTS1 + OUTPUTS2
    place = ((FIRST_PART + split) * tokens + token).to(tl.int64) * width + (first_output + output)[:, None]
    tl.store(Out + place, total.to(Out.dtype.element_ty), (token < tokens) & (output[:, None] < outputs))


@triton.jit
def _load_weights(rows, column, INPUTS: tl.constexpr, SHARE: tl.constexpr):
    if INPUTS % SHARE == 0:
        weights = tl.load(rows + column[None, :])
    else:
        weights = tl.load(rows + column[None, :], column[None, :] < INPUTS, other=0)
    return weights


@triton.jit
def _scale_and_shift(total, Scales, Bias, output, split):
    if Scales is not None:
        total *= tl.load(Scales + output)[:, None]
    if Bias is not None:
        total += tl.where(split == 0, tl.load(Bias + output).to(tl.float32), 0.0)[:, None]
    return total
