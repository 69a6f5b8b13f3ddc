"""Tokenised rows as flat arrays, and the choice of those that are held out."""

import hashlib
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np


class Piece(NamedTuple):
    """A chat document, or plain text no longer than a window."""

    token_ids: np.ndarray  # [L] int32
    supervised: np.ndarray  # [L] bool


class Pieces(NamedTuple):
    """P pieces of N tokens in all."""

    token_ids: np.ndarray  # [N] int32
    supervised: np.ndarray  # [N] bool
    lengths: np.ndarray  # [P] int64
    opens_row: np.ndarray  # [P] bool: it is the first piece of a source's row
    digests: np.ndarray  # [P] uint64, of its tokens and flags
    plain_text: bool

    @classmethod
    def of(cls, rows: Sequence[Sequence[Piece]], plain_text: bool) -> "Pieces":
        pieces = list(chain.from_iterable(rows))
        ids = [piece.token_ids.tobytes() for piece in pieces]
        flags = [piece.supervised.tobytes() for piece in pieces]
        digests = [hashlib.blake2b(a + b, digest_size=8).digest() for a, b in zip(ids, flags, strict=True)]
        return cls(
            np.frombuffer(b"".join(ids), "<i4"),
            np.frombuffer(b"".join(flags), bool),
            np.array([len(piece) for piece in flags], np.int64),
            np.array([index == 0 for row in rows for index in range(len(row))], bool),
            np.frombuffer(b"".join(digests), "<u8"),
            plain_text,
        )

    @classmethod
    def joined(cls, parts: Sequence["Pieces"]) -> "Pieces":
        *arrays, plain_text = zip(*parts, strict=True)
        return cls._make([*map(np.concatenate, arrays), any(plain_text)])

    def held_out(self, at_most: int) -> "Pieces":
        """A tenth of the distinct rows, but from 1 to `at_most`.

        Those with the smallest digests are taken, so that the choice depends on nothing but the content.
        """
        units, first_pieces = np.unique(self._units, return_index=True)
        _, distinct = np.unique(self.digests[first_pieces], return_index=True)
        return self._select(np.isin(self._units, units[distinct[: min(at_most, max(len(distinct) // 10, 1))]]))

    def without(self, digests: Sequence[int]) -> "Pieces":
        """All but the rows in which a piece has one of these digests."""
        return self._select(~np.isin(self._units, self._units[np.isin(self.digests, np.array(digests, np.uint64))]))

    @property
    def _units(self) -> np.ndarray:
        # The documents of a conversation repeat each other, so they go together. A long text can be divided.
        return np.arange(len(self.lengths)) if self.plain_text else self.opens_row.cumsum()

    def _select(self, chosen: np.ndarray) -> "Pieces":
        """`chosen` is [P] bool. A piece that follows a gap opens a row of its own."""
        tokens, opens_row = np.repeat(chosen, self.lengths), self.opens_row | ~np.r_[False, chosen[:-1]]
        of_pieces = self.lengths[chosen], opens_row[chosen], self.digests[chosen]
        return Pieces(self.token_ids[tokens], self.supervised[tokens], *of_pieces, self.plain_text)
