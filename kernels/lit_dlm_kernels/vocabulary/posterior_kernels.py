# mypy: allow-untyped-defs, allow-incomplete-defs
"""The prior, the softmax, the cross-entropy and the mean embedding, in one pass over the vocabulary."""

import triton
import triton.language as tl


@triton.jit
def _dot(a, b):
    # The prior reaches the hundreds, where one tf32 product would be off by a tenth. Three are as good as fp32.
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def _load_latents(Latents, row, rows, latent_size, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)[None, :]
    return tl.load(Latents + row[:, None] * latent_size + column, (row[:, None] < rows) & (column < latent_size), 0.0)


@triton.jit
def _scores(Logits, row, token, rows, vocab_size, evidence, table, PRIOR: tl.constexpr):
    is_inside = (row[:, None] < rows) & (token[None, :] < vocab_size)
    scores = tl.load(Logits + row[:, None].to(tl.int64) * vocab_size + token[None, :], is_inside, 0.0).to(tl.float32)
    if PRIOR:
        scores += _dot(evidence, tl.trans(table))
    return tl.where(token[None, :] < vocab_size, scores, float("-inf"))


@triton.jit(do_not_specialize=["rows"])
def posterior_parts(
    Logits, Evidence, Table, Targets, Peaks, Totals, Chosen, Sums, rows, vocab_size, latent_size,
    PRIOR: tl.constexpr, SPLIT: tl.constexpr, ROW_TILE: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """For some rows and `SPLIT` tokens: the highest score, Σ e and Σ e E with e = exp(score − it), and the target's."""
    row, split = tl.program_id(0) * ROW_TILE + tl.arange(0, ROW_TILE), tl.program_id(1)
    evidence, target = _load_latents(Evidence, row, rows, latent_size, WIDTH), tl.load(Targets + row, row < rows, -1)
    peak, sums = tl.full([ROW_TILE], float("-inf"), tl.float32), tl.zeros([ROW_TILE, WIDTH], tl.float32)
    total, chosen = tl.zeros([ROW_TILE], tl.float32), tl.zeros([ROW_TILE], tl.float32)
    for first in range(split * SPLIT, tl.minimum((split + 1) * SPLIT, vocab_size), TILE):
        token = first + tl.arange(0, TILE)
        table = _load_latents(Table, token, vocab_size, latent_size, WIDTH)
        scores = _scores(Logits, row, token, rows, vocab_size, evidence, table, PRIOR)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        safe = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        rescale, weights = tl.exp(peak - safe), tl.exp(scores - safe[:, None])
        peak, total = new_peak, total * rescale + tl.sum(weights, 1)
        sums = sums * rescale[:, None] + _dot(weights, table)
        chosen += tl.sum(tl.where(token[None, :] == target[:, None], scores, 0.0), 1)
    part, column = row * tl.num_programs(1) + split, tl.arange(0, WIDTH)[None, :]
    tl.store(Peaks + part, peak, row < rows)
    tl.store(Totals + part, total, row < rows)
    tl.store(Chosen + part, chosen, row < rows)
    tl.store(Sums + part[:, None] * latent_size + column, sums, (row[:, None] < rows) & (column < latent_size))


@triton.jit(do_not_specialize=["rows"])
def posterior_gradients(
    Logits, Evidence, Table, Targets, Peaks, Totals, DLosses, DMeans, Offsets, DLogits, DTable,
    rows, vocab_size, latent_size,
    PRIOR: tl.constexpr, TRAINS_TABLE: tl.constexpr, ROW_TILE: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A program takes some tokens through all rows, so the table's gradient needs no atomics.

    d score = p (d mean · E + offset) − d loss [token = target], where the offset is d loss − d mean · mean.
    """
    token = tl.program_id(0) * TILE + tl.arange(0, TILE)
    table, d_table = _load_latents(Table, token, vocab_size, latent_size, WIDTH), tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(0, rows, ROW_TILE):
        row = first + tl.arange(0, ROW_TILE)
        evidence = _load_latents(Evidence, row, rows, latent_size, WIDTH)
        d_mean = _load_latents(DMeans, row, rows, latent_size, WIDTH)
        scores = _scores(Logits, row, token, rows, vocab_size, evidence, table, PRIOR)
        p = tl.exp(scores - tl.load(Peaks + row, row < rows, 0.0)[:, None])
        p *= 1 / tl.load(Totals + row, row < rows, 1.0)[:, None]
        is_target = token[None, :] == tl.load(Targets + row, row < rows, -1)[:, None]
        d_scores = p * (_dot(d_mean, tl.trans(table)) + tl.load(Offsets + row, row < rows, 0.0)[:, None])
        d_scores -= tl.where(is_target, tl.load(DLosses + row, row < rows, 0.0)[:, None], 0.0)
        Out = DLogits + row[:, None].to(tl.int64) * vocab_size + token[None, :]
        tl.store(Out, d_scores.to(DLogits.dtype.element_ty), (row[:, None] < rows) & (token[None, :] < vocab_size))
        if TRAINS_TABLE:
            d_table += _dot(tl.trans(p), d_mean)
            if PRIOR:
                d_table += _dot(tl.trans(d_scores), evidence)
    if TRAINS_TABLE:
        column = tl.arange(0, WIDTH)[None, :]
        is_inside = (token[:, None] < vocab_size) & (column < latent_size)
        tl.store(DTable + token[:, None] * latent_size + column, d_table, is_inside)
