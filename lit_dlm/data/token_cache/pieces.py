"""Tokenised rows, and the choice of those that are held out."""

import hashlib
from collections.abc import Callable, Container
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Piece(NamedTuple):
    """A chat document, or plain text no longer than a window, as a shard stores it."""

    token_ids: bytes  # int32
    supervised: bytes  # bool
    digest: int  # of both
    plain_text: bool

    @classmethod
    def of(cls, token_ids: ArrayLike, supervised: ArrayLike, *, plain_text: bool = False) -> "Piece":
        ids, flags = np.asarray(token_ids, "<i4").tobytes(), np.asarray(supervised, bool).tobytes()
        digest = hashlib.blake2b(ids + flags, digest_size=8).digest()
        return cls(ids, flags, int.from_bytes(digest, "little"), plain_text)

    @property
    def length(self) -> int:
        return len(self.supervised)


TokenRow = list[Piece]  # those of one row of a source; never empty


def held_out(rows: list[TokenRow], at_most: int) -> list[TokenRow]:
    """A tenth of the distinct rows, but from 1 to `at_most`. Each piece of plain text counts as a row.

    Those with the smallest digests are taken, so that the choice depends on nothing but the content.
    """
    distinct = sorted({piece.digest for row in rows for piece in (row if row[0].plain_text else row[:1])})
    wanted = dict.fromkeys(distinct[: min(at_most, max(len(distinct) // 10, 1))], True)
    # Popping takes only the first of several copies.
    return [kept for row in rows for kept in _select(row, lambda unit: wanted.pop(unit[0].digest, False))]


def without(row: TokenRow, digests: Container[int]) -> list[TokenRow]:
    """What is left of a row without the pieces that have one of these digests."""
    return _select(row, lambda unit: not any(piece.digest in digests for piece in unit))


def _select(row: TokenRow, keep: Callable[[TokenRow], bool]) -> list[TokenRow]:
    # The documents of a conversation repeat each other, so they go together. A long text can be divided.
    if not row[0].plain_text:
        return [row] if keep(row) else []
    return [list(run) for is_kept, run in groupby(row, lambda piece: keep([piece])) if is_kept]
