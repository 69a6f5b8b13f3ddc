# mypy: allow-untyped-defs, allow-incomplete-defs
"""Cross-entropy, KL and L1 in Triton. A program takes one row, where q is the softmax of its logits."""

import triton
import triton.language as tl

# What a row's distance from the teacher is.
NONE, KL, L1 = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _load(Row, column, vocab_size):
    return tl.load(Row + column, column < vocab_size, other=float("-inf")).to(tl.float32)


@triton.jit
def _raise_peak(peak, x):
    """The new maximum, what rescales the sums so far, and exp(x − maximum)."""
    new = tl.maximum(peak, tl.max(x, 0))
    safe = tl.where(new == float("-inf"), 0.0, new)
    return new, tl.exp(peak - safe), tl.exp(x - safe)


@triton.jit
def _sign(x):
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))


@triton.jit
def row_losses(
    Logits, Targets, Teacher, TeacherNormalisers, Normalisers, CrossEntropies, Distances, MeanSigns, vocab_size,
    DISTANCE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """KL writes the teacher's log-normalisers, and L1 reads them. `MeanSigns` is Σ q sign(q − p), for L1's gradient."""
    row = tl.program_id(0).to(tl.int64)
    Logits += row * vocab_size
    Teacher += row * vocab_size
    peak, total = tl.full([], float("-inf"), tl.float32), tl.full([], 0, tl.float32)
    teacher_peak, teacher_total, gap = peak, total, total
    for first in range(0, vocab_size, TILE):
        column = first + tl.arange(0, TILE)
        logits = _load(Logits, column, vocab_size)
        peak, rescale, weights = _raise_peak(peak, logits)
        total = total * rescale + tl.sum(weights, 0)
        if DISTANCE == KL:
            teacher = _load(Teacher, column, vocab_size)
            teacher_peak, rescale, weights = _raise_peak(teacher_peak, teacher)
            teacher_total = teacher_total * rescale + tl.sum(weights, 0)
            differences = tl.where(weights == 0, 0.0, teacher) - tl.where(weights == 0, 0.0, logits)
            gap = gap * rescale + tl.sum(weights * differences, 0)
    normaliser = peak + tl.log(total)
    tl.store(Normalisers + row, normaliser)

    target = tl.load(Targets + row)
    # A target past the vocabulary gives NaN, which training reports.
    chosen = tl.load(Logits + target, (target >= 0) & (target < vocab_size), other=float("nan")).to(tl.float32)
    tl.store(CrossEntropies + row, tl.where(target >= 0, (peak - chosen) + tl.log(total), 0.0))

    if DISTANCE == KL:
        teacher_normaliser = teacher_peak + tl.log(teacher_total)
        tl.store(TeacherNormalisers + row, teacher_normaliser)
        tl.store(Distances + row, gap / teacher_total - teacher_normaliser + normaliser)
    if DISTANCE == L1:
        teacher_normaliser = tl.load(TeacherNormalisers + row)
        distance, mean_sign = tl.full([], 1, tl.float32), tl.full([], 0, tl.float32)
        for first in range(0, vocab_size, TILE):
            column = first + tl.arange(0, TILE)
            q = tl.exp(_load(Logits, column, vocab_size) - normaliser)
            p = tl.exp(_load(Teacher, column, vocab_size) - teacher_normaliser)
            distance += tl.sum(tl.abs(q - p) - p, 0)
            mean_sign += tl.sum(q * _sign(q - p), 0)
        tl.store(Distances + row, distance)
        tl.store(MeanSigns + row, mean_sign)


@triton.jit
def row_gradients(
    Logits, Targets, Teacher, TeacherNormalisers, Normalisers, MeanSigns, DCrossEntropies, DDistances, DLogits,
    vocab_size, DISTANCE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """No sum is left to take, so a program has one tile of a row."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    q = tl.exp(_load(Logits + row * vocab_size, column, vocab_size) - tl.load(Normalisers + row))
    target = tl.load(Targets + row)
    gradient = tl.where(target >= 0, tl.load(DCrossEntropies + row), 0.0) * (q - tl.where(column == target, 1.0, 0.0))
    if DISTANCE != NONE:
        p = tl.exp(_load(Teacher + row * vocab_size, column, vocab_size) - tl.load(TeacherNormalisers + row))
        if DISTANCE == KL:
            gradient += tl.load(DDistances + row) * (q - p)
        else:
            gradient += tl.load(DDistances + row) * q * (_sign(q - p) - tl.load(MeanSigns + row))
    tl.store(DLogits + row * vocab_size + column, gradient.to(DLogits.dtype.element_ty), column < vocab_size)
