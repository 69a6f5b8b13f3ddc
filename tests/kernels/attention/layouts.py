"""The attention patterns of the methods, as ranges, written out query by query."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lit_dlm_kernels import Spans

Ranges = tuple[int, int, int, int]


@dataclass
class Layout:
    rows: list[list[Ranges]]
    key_length: int

    def spans(self, device="cpu"):
        return Spans(torch.tensor(self.rows, device=device), self.key_length)

    def mask(self):
        """Booleans [B, Tq, Tk], made without the code under test."""
        mask = torch.zeros(len(self.rows), len(self.rows[0]), self.key_length, dtype=torch.bool)
        for b, row in enumerate(self.rows):
            for i, (start1, end1, start2, end2) in enumerate(row):
                mask[b, i, max(start1, 0) : max(end1, 0)] = True
                mask[b, i, max(start2, 0) : max(end2, 0)] = True
        return mask


def packed(lengths: Sequence[int], window=10**9):
    """Causal documents end to end, each token seeing at most `window` keys."""
    row = []
    for length in lengths:
        start = len(row)
        row += [(max(start, i + 1 - window), i + 1, 0, 0) for i in range(start, start + length)]
    return Layout([row], len(row))


def two_streams(documents: Sequence[tuple[int, int]], block, context="clean prefix", causal=False):
    """The clean tokens of all (prompt length, answer blocks) documents, then their noisy answer blocks."""
    clean_length = sum(prompt + blocks * block for prompt, blocks in documents)
    clean, noisy = [], []
    for prompt, blocks in documents:
        start, noisy_start = len(clean), clean_length + len(noisy)
        answer, noisy_end = start + prompt, noisy_start + blocks * block
        for i in range(start, answer + blocks * block):
            block_end = answer + ((i - answer) // block + 1) * block
            clean.append((start, i + 1 if causal else block_end, 0, 0))
        for offset in range(0, blocks * block, block):
            own = noisy_start + offset
            noisy += block * [
                {
                    "clean prefix": (start, answer + offset, own, own + block),
                    "noisy prefix": (start, answer, noisy_start, own + block),
                    "bidirectional": (noisy_start, noisy_end, 0, 0),
                    "own block": (0, 0, own, own + block),
                }[context]
            ]
    return Layout([clean + noisy], len(clean) + len(noisy))


def decoding(cached: Sequence[int | None], queries, causal):
    """New tokens after `cached` keys in each row. A row of None has finished and sees nothing."""
    rows = [
        [(0, 0, 0, 0) if n is None else (0, n, n, n + (i + 1 if causal else queries)) for i in range(queries)]
        for n in cached
    ]
    return Layout(rows, max(n or 0 for n in cached) + queries)


def drafting(history, anchors: Sequence[int], window, slots):
    """DLite's teacher: each anchor's slots see a window of history and each other."""
    row = []
    for anchor in anchors:
        own = history + len(row)
        row += slots * [(max(0, anchor - window), anchor, own, own + slots)]
    return Layout([row], history + len(row))


DOCUMENTS = [(19, 3), (0, 2), (30, 1), (5, 4)]
# Long enough for the PyTorch path to split off shared prefixes.
LONG_DOCUMENT = two_streams([(10, 17), (0, 1)], 32)
LAYOUTS = {
    "packed causal": packed([70, 1, 33, 50]),
    "sliding window": packed([150, 20], window=24),
    "clean prefix": two_streams(DOCUMENTS, 8),
    "clean prefix, causal": two_streams(DOCUMENTS, 8, causal=True),
    "noisy prefix": two_streams(DOCUMENTS, 8, "noisy prefix"),
    "bidirectional": two_streams(DOCUMENTS, 8, "bidirectional"),
    "own block": two_streams(DOCUMENTS, 8, "own block"),
    "one document": two_streams([(0, 5)], 32),
    "one token": decoding([150], 1, causal=True),
    "one token, ragged": decoding([90, None, 3], 1, causal=True),
    "one block, ragged": decoding([0, 140, None], 16, causal=False),
    "verification": decoding([77, 20], 7, causal=True),
    "prefill chunk": decoding([64, 0], 100, causal=True),
    "drafting": drafting(200, [180, 3, 0, 97, 200, 98], window=32, slots=9),
}
