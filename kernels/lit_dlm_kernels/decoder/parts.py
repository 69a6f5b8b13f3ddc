# mypy: allow-untyped-defs, allow-incomplete-defs
"""Kernels that add up the parts [splits, tokens, outputs] of a matmul, always in the same order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lit_dlm_kernels.decoder.launching import launch_settings, let_next_start, wait
from lit_dlm_kernels.decoder.options import Options
from lit_dlm_kernels.sizes import cdiv, power_of_two

SUM_TILE = 1024  # values for each program
NORM_TILE = 4096


def add_parts(parts: Tensor, dtype: torch.dtype, options: Options, *, gated: bool = False, scale: float = 1) -> Tensor:
    """scale · Σ parts, as [tokens, outputs]. If `gated`, silu of its first half times its second half."""
    splits, tokens, outputs = parts.shape
    out = parts.new_empty(tokens, outputs // (1 + gated), dtype=dtype)
    columns = min(SUM_TILE, power_of_two(out.shape[1]))
    rows = SUM_TILE // columns
    sum_parts[cdiv(tokens, rows), cdiv(out.shape[1], columns)](
        parts, out, tokens, float(scale), out.shape[1], splits, rows, columns, gated, **launch_settings(options)
    )
    return out


def add_and_normalize(
    hidden: Tensor, parts: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, options: Options
) -> Tensor:
    """Add the parts to the fp32 residual stream `hidden` [tokens, size] in place, and return its RMSNorm."""
    (tokens, size), normed = hidden.shape, torch.empty_like(hidden, dtype=dtype)
    width = power_of_two(size)
    rows = cdiv(NORM_TILE, width)
    residual_norm[(cdiv(tokens, rows),)](
        parts, hidden, weight, normed, tokens, float(eps), size, 0 if parts is None else len(parts), rows, width,
        num_warps=8 if width <= NORM_TILE else 16, **launch_settings(options),
    )  # fmt: skip
    return normed


@triton.jit
def load_sum(pointers, part_stride, mask, SPLITS: tl.constexpr):
    total = tl.load(pointers, mask, other=0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(pointers + split * part_stride, mask, other=0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["tokens"])
def sum_parts(
    Parts, Out, tokens, scale,
    OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    GATED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAP)
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (token < tokens) & (column < OUTPUTS)
    width: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    source, part_stride = Parts + token * width + column, tokens.to(tl.int64) * width
    wait(OVERLAP)
    total = load_sum(source, part_stride, inside, SPLITS) * scale
    if GATED:
        total = total * tl.sigmoid(total) * load_sum(source + OUTPUTS, part_stride, inside, SPLITS) * scale
    tl.store(Out + token * OUTPUTS + column, total.to(Out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tokens"])
def residual_norm(
    Parts, Hidden, Weight, Normed, tokens, eps,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAP)
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    inside, place = (token < tokens) & (column < SIZE), token * SIZE + column
    weight = tl.load(Weight + column, column < SIZE, other=0.0).to(tl.float32)
    wait(OVERLAP)
    hidden = tl.load(Hidden + place, inside, other=0.0)
    if SPLITS > 0:
        hidden += load_sum(Parts + place, tokens.to(tl.int64) * SIZE, inside, SPLITS)
        tl.store(Hidden + place, hidden, inside)
    normed = hidden * tl.rsqrt(tl.sum(hidden * hidden, 1) / SIZE + eps)[:, None] * weight
    tl.store(Normed + place, normed.to(Normed.dtype.element_ty), inside)
