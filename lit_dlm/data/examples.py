"""Examples as ranges of a token file: holding out and packing move no token."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch

from lit_dlm.data.batch import Documents
from lit_dlm.data.cache import TokenFile


@dataclass(frozen=True)
class Examples:
    """E examples of D documents in all. An example is one chat document, or a window of plain text."""

    file: TokenFile
    pieces: np.ndarray  # those of the file that the examples are made of
    starts: np.ndarray  # [D] where each document begins in the file
    lengths: np.ndarray  # [D]
    offsets: np.ndarray  # [E + 1] into the documents

    @classmethod
    def of(cls, file: TokenFile, pieces: np.ndarray, window: int) -> "Examples":
        """The examples made of these pieces, which are in ascending order."""
        starts, stops = file.offsets[pieces], file.offsets[pieces + 1]
        if not file.report.plain_text:
            return cls(file, pieces, starts, stops - starts, np.arange(len(pieces) + 1))
        # Neighbouring pieces of one row are one document again.
        edge = (starts[1:] != stops[:-1]) | (np.diff(file.rows[pieces]) != 0)
        starts, stops = starts[np.r_[True, edge]], stops[np.r_[edge, True]]
        return cls(file, pieces, *pack(starts, stops - starts, window))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def gather(self, examples: np.ndarray) -> tuple[Documents, list[int]]:
        """The documents of these examples, and the offsets that say which belong to each."""
        counts = self.offsets[examples + 1] - self.offsets[examples]
        documents = _ranges(self.offsets[examples], counts)
        lengths = self.lengths[documents]
        tokens = _ranges(self.starts[documents], lengths)
        arrays = self.file.token_ids[tokens].astype(np.int64), self.file.supervised[tokens], lengths
        return Documents(*map(torch.from_numpy, arrays)), [0, *counts.cumsum().tolist()]

    def digest(self) -> bytes:
        """Of the tokens, which of them are supervised, and how they are divided."""
        parts = self.file.digests[self.pieces], self.lengths, self.offsets
        return b"".join(hashlib.sha256(part.tobytes()).digest() for part in parts)


def pack(starts: np.ndarray, lengths: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Lay documents end to end and cut every `window` tokens. Returns the new starts, lengths and offsets."""
    ends = lengths.cumsum()
    begins, window_edges = ends - lengths, np.r_[0 : ends[-1] : window, ends[-1]]
    cuts = np.union1d(begins, window_edges)
    document = np.searchsorted(ends, cuts[:-1], side="right")
    offsets = np.flatnonzero(np.isin(cuts, window_edges))
    return starts[document] + cuts[:-1] - begins[document], np.diff(cuts), offsets


def hold_out(file: TokenFile, at_most: int) -> tuple[np.ndarray, np.ndarray]:
    """The pieces for training and for validation: a tenth of the distinct rows, but from 1 to `at_most`.

    Those with the smallest digests are taken, so that the choice depends on nothing but the content.
    """
    # The documents of a conversation repeat each other, so they go together. A long text can be divided.
    unit = np.arange(len(file.rows)) if file.report.plain_text else file.rows
    units, first_pieces = np.unique(unit, return_index=True)
    _, distinct = np.unique(file.digests[first_pieces], return_index=True)
    held = np.isin(unit, units[distinct[: min(at_most, max(len(distinct) // 10, 1))]])
    seen_in_validation = np.isin(unit, unit[np.isin(file.digests, file.digests[held])])
    return np.flatnonzero(~seen_in_validation), np.flatnonzero(held)


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges [start, start + length), end to end."""
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
