# mypy: allow-untyped-defs, allow-incomplete-defs
"""Span attention of a flat list of queries, on keys that are read from their pages.

A tile of keys is a page. Split s takes a row's pages s, s + SPLITS, … at any length, and a page of which a query sees
nothing leaves its sums exactly as they were. The split gives a normalised output O_s and the base-2 log-sum-exp L_s:

    O = Σ_s 2^(L_s − max L) O_s / Σ_s 2^(L_s − max L)
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lit_dlm_kernels.decoder.launching import launch_settings, let_next_start, wait
from lit_dlm_kernels.decoder.options import Options
from lit_dlm_kernels.sizes import cdiv, power_of_two
from lit_dlm_kernels.triton_backend import configs

# Pairs of a query and a head of its group. One size for all passes, since it sets the order of a row's sums.
PAIR_TILE = 64
# Triton shares them between a page's number and its keys. With fewer, no keys arrive while a page is worked on.
STAGES = 5
MERGE_TILE = 2048
# More than run at once, so that long rows beside short ones are still shared out.
PROGRAMS_PER_MULTIPROCESSOR = 8


class Rows(NamedTuple):
    """The rows of a pass. Tokens from `starts[-1]` on are padding. Both tensors are contiguous int64."""

    table: Tensor  # [R, P] the pages of each row, which cover its ranges
    starts: Tensor  # [R + 1] each row's first token
    width: int  # no row has more tokens
    page_size: int


class PagedAttention:
    """The attention of one pass. Its layers share the buffers, so a result lasts until the next call."""

    def __init__(self, rows: Rows, like: Tensor, splits: int, options: Options) -> None:
        """`like` has the shape [N, H, D], dtype and device of the queries."""
        self.rows, self.splits, self.options = rows, splits, options
        self.log_sum_exp: Tensor | None = None
        # No program writes for a padding token, so it keeps these values, which mean that it sees nothing.
        if splits == 1:
            self.out = self.parts = like.new_zeros(like.shape)
        else:
            self.out = like.new_empty(like.shape)
            self.parts = like.new_empty(*like.shape[:2], splits, like.shape[2], dtype=torch.float32)
            self.log_sum_exp = self.parts.new_full(self.parts.shape[:3], -math.inf)

    def __call__(
        self, q: Tensor, keys: Tensor, values: Tensor, ranges: Tensor, scale: float, tree_bits: Tensor | None = None
    ) -> Tensor:
        """q [N, H, D], keys and values [Hkv, places, D] and `ranges` [N, 4] → [N, H, D]. All are contiguous.

        Bit i of `tree_bits` [N] says whether a query sees key i of its second range. −1 shows a range of any length.
        """
        (tokens, heads, size), (kv_heads, head_stride, _), rows = q.shape, keys.shape, self.rows
        tiles, width = cdiv(rows.width * heads // kv_heads, PAIR_TILE), configs.padded_width(size)
        # In a large batch one program takes several splits in turn, which changes no bit.
        wanted = PROGRAMS_PER_MULTIPROCESSOR * configs.multiprocessors(q.device)
        programs = min(self.splits, power_of_two(cdiv(wanted, tiles * kv_heads * len(rows.table))))
        attend[tiles * programs, kv_heads, len(rows.table)](
            q, keys, values, rows.table, rows.starts, ranges, tree_bits, self.parts, self.log_sum_exp,
            scale * math.log2(math.e), programs, rows.table.shape[1], head_stride,
            heads, kv_heads, size, width, PAIR_TILE, rows.page_size, self.splits,
            num_warps=4, num_stages=STAGES, **launch_settings(self.options),
        )  # fmt: skip
        if self.splits > 1:
            queries = cdiv(MERGE_TILE, self.splits * width)
            merge_splits[(cdiv(tokens * heads, queries),)](
                self.parts, self.log_sum_exp, self.out, tokens * heads, size, width, queries, self.splits,
                num_warps=1, **launch_settings(self.options),
            )  # fmt: skip
        return self.out


@triton.jit(
    do_not_specialize=["programs", "table_width", "head_stride"],
    do_not_specialize_on_alignment=["Table", "RowStarts", "Ranges", "TreeBits"],
)
def attend(
    Q, Keys, Values, Table, RowStarts, Ranges, TreeBits, Parts, LogSumExp, scale, programs, table_width, head_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    PAIRS: tl.constexpr, PAGE: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`programs` programs for each tile of pairs, key head and row. With one split, `Parts` is the output."""
    let_next_start(OVERLAP)
    group: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head, row = tl.program_id(0) // programs, tl.program_id(1), tl.program_id(2)
    wait(OVERLAP)
    first_token = tl.load(RowStarts + row)
    pairs = (tl.load(RowStarts + row + 1) - first_token).to(tl.int32) * group
    if tile * PAIRS >= pairs:
        return

    pair, channel = tile * PAIRS + tl.arange(0, PAIRS), tl.arange(0, WIDTH)[None, :]
    exists, token = pair < pairs, first_token + pair // group
    query = token * HEADS + kv_head * group + pair % group
    q = tl.load(Q + query[:, None] * SIZE + channel, exists[:, None] & (channel < SIZE), other=0.0)
    start1, end1 = _load_range(Ranges + token * 4, exists)
    start2, end2 = _load_range(Ranges + token * 4 + 2, exists)
    end = tl.max(tl.maximum(tl.where(start1 < end1, end1, 0), tl.where(start2 < end2, end2, 0)), 0)
    start = tl.min(tl.minimum(tl.where(start1 < end1, start1, end), tl.where(start2 < end2, start2, end)), 0)
    first_page, end_page = start // PAGE, tl.cdiv(end, PAGE)
    if TreeBits is not None:
        bits = tl.load(TreeBits + token, exists, other=0)
    pages, head_start = Table + row.to(tl.int64) * table_width, kv_head.to(tl.int64) * head_stride
    in_page = tl.arange(0, PAGE)[:, None] * SIZE + channel

    for split in range(tl.program_id(0) % programs, SPLITS, programs):
        peak = tl.full([PAIRS], float("-inf"), tl.float32)
        total = tl.zeros([PAIRS], tl.float32)
        out = tl.zeros([PAIRS, WIDTH], tl.float32)
        own_first_page = first_page + (split + SPLITS - first_page % SPLITS) % SPLITS
        for page in range(own_first_page, end_page, SPLITS):
            key = page * PAGE + tl.arange(0, PAGE)
            page_start = (head_start + tl.load(pages + page) * PAGE) * SIZE
            in_use = (key[:, None] < end) & (channel < SIZE)
            k = tl.load(Keys + page_start + in_page, in_use, other=0.0)
            v = tl.load(Values + page_start + in_page, in_use, other=0.0)
            at = key[None, :]
            seen = (start2[:, None] <= at) & (at < end2[:, None])
            if TreeBits is not None:
                seen &= ((bits[:, None] >> ((at - start2[:, None]) & 63).to(tl.int64)) & 1) == 1
            seen |= (start1[:, None] <= at) & (at < end1[:, None])
            scores = tl.where(seen, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
            weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
            total = total * decay + tl.sum(weights, 1)
            out = tl.dot(weights.to(v.dtype), v, out * decay[:, None])
            peak = new_peak

        part, total = query * SPLITS + split, tl.where(total == 0, 1.0, total)
        if SPLITS > 1:
            tl.store(LogSumExp + part, peak + tl.log2(total), exists)
        if (own_first_page < end_page) | (SPLITS == 1):
            result = (out * (1 / total)[:, None]).to(Parts.dtype.element_ty)
            tl.store(Parts + part[:, None] * SIZE + channel, result, exists[:, None] & (channel < SIZE))


@triton.jit
def _load_range(bounds, exists):
    return tl.load(bounds, exists, other=0).to(tl.int32), tl.load(bounds + 1, exists, other=0).to(tl.int32)


@triton.jit(do_not_specialize=["queries"])
def merge_splits(
    Parts, LogSumExp, Out, queries,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A part whose log-sum-exp is −∞ is not read. A query that sees nothing gives zeros."""
    let_next_start(OVERLAP)
    query = (tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)).to(tl.int64)[:, None]
    part, channel = query * SPLITS + tl.arange(0, SPLITS)[None, :], tl.arange(0, WIDTH)
    wait(OVERLAP)
    log_sum_exp = tl.load(LogSumExp + part, query < queries, other=float("-inf"))
    written = (log_sum_exp != float("-inf"))[:, :, None] & (channel < SIZE)[None, None, :]
    parts = tl.load(Parts + part[:, :, None] * SIZE + channel[None, None, :], written, other=0.0)
    peak = tl.max(log_sum_exp, 1)
    weights = tl.exp2(log_sum_exp - tl.where(peak == float("-inf"), 0.0, peak)[:, None])
    total = tl.sum(weights, 1)
    out = tl.sum(weights[:, :, None] * parts, 1) / tl.where(total == 0, 1.0, total)[:, None]
    inside = (query < queries) & (channel < SIZE)[None, :]
    tl.store(Out + query * SIZE + channel[None, :], out.to(Out.dtype.element_ty), inside)
