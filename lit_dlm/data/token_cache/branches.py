"""The turns of a conversation as one example: a whole turn, the trunk, and then what each other turn adds to it.

A stored branch begins with −n in place of a token: it goes on from the trunk's first n tokens.
"""

from collections.abc import Sequence

import numpy as np

from lit_dlm.data.token_cache.pieces import Piece, TokenRow


def branched(turns: Sequence[Piece], max_length: int) -> TokenRow:
    """As many turns as fit go into each example, in this order. So the longest history should come first."""
    examples: list[list[tuple[np.ndarray, np.ndarray]]] = []
    room = 0
    for turn in turns:
        token_ids, supervised = np.frombuffer(turn.token_ids, "<i4"), np.frombuffer(turn.supervised, bool)
        # The prompt's last token stays in the branch, so that every answer follows the token that predicts it.
        shared = _common(examples[-1][0][0], token_ids[: supervised.argmax() - 1]) if examples else 0
        if shared and turn.length - shared <= room:
            examples[-1].append((np.r_[-shared, token_ids[shared:]], np.r_[False, supervised[shared:]]))
            room -= turn.length - shared
        else:
            examples.append([(token_ids, supervised)])
            room = max_length - turn.length
    return [Piece.of(*map(np.concatenate, zip(*parts, strict=True))) for parts in examples]


def with_branches_as_documents(
    token_ids: np.ndarray, supervised: np.ndarray, lengths: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Stored documents → their tokens, flags, lengths and shared tokens, and the `offsets` among these documents."""
    is_token, stored = token_ids >= 0, np.r_[0, lengths.cumsum()]
    edges = np.union1d(stored, np.flatnonzero(~is_token))
    shared = np.maximum(-token_ids[edges[:-1]], 0)
    lengths, offsets = np.diff(edges) - (shared > 0), np.searchsorted(edges, stored[offsets])
    return token_ids[is_token], supervised[is_token], lengths, shared, offsets


def _common(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(np.r_[one[:length] != other[:length], True].argmax())
