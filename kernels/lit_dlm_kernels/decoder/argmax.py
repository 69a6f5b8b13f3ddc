# mypy: allow-untyped-defs, allow-incomplete-defs
"""From logits to the most likely token and its probability, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lit_dlm_kernels.decoder.launching import aligned, launch_settings, let_next_start, wait
from lit_dlm_kernels.decoder.options import Options
from lit_dlm_kernels.sizes import power_of_two

# One program reads a whole row, so it needs many loads in flight.
TILE = 16384


def most_likely(logits: Tensor, banned: int, options: Options) -> tuple[Tensor, Tensor]:
    """[n, V] → each row's first argmax and its probability, without the token `banned`."""
    rows, vocab_size = logits.shape
    tokens, confidences = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows, dtype=torch.float32)
    if rows:
        argmax[(rows,)](
            aligned(logits), tokens, confidences, banned % vocab_size, vocab_size, min(TILE, power_of_two(vocab_size)),
            num_warps=16, **launch_settings(options),
        )  # fmt: skip
    return tokens, confidences


@triton.jit(do_not_specialize=["banned"])
def argmax(Logits, Tokens, Confidences, banned, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    let_next_start(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    peak, total, best = tl.full([], float("-inf"), tl.float32), tl.full([], 0, tl.float32), tl.full([], 0, tl.int32)
    wait(OVERLAP)
    for first in range(0, VOCAB_SIZE, TILE):
        token = first + tl.arange(0, TILE)
        logits = tl.load(Logits + row * VOCAB_SIZE + token, token < VOCAB_SIZE, other=float("-inf")).to(tl.float32)
        logits = tl.where(token == banned, float("-inf"), logits)
        tile_peak = tl.max(logits, 0)
        if tile_peak > peak:
            best = tl.min(tl.where(logits == tile_peak, token, VOCAB_SIZE - 1), 0)
            total *= tl.exp(peak - tile_peak)
            peak = tile_peak
        total += tl.sum(tl.exp(logits - tl.where(peak == float("-inf"), 0.0, peak)), 0)
    tl.store(Tokens + row, best.to(tl.int64))
    tl.store(Confidences + row, 1 / total)
