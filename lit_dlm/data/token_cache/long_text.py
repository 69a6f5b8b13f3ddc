"""A long text's tokens, a stretch at a time. A tokenizer needs about 200 bytes for each character that it is given."""

import re
from collections.abc import Iterator
from itertools import chain

import numpy as np

from lit_dlm.data.chat.codec import Codec
from lit_dlm.errors import require

STRETCH = 1 << 18  # characters
_AROUND = 256  # characters on each side of a cut, which is more than a token spans
_LONGEST_UNCUT = 16 * STRETCH
_WORD_EDGE = re.compile(r"\b")


def encode_long_text(text: str, codec: Codec, *, special_tokens: bool = True) -> np.ndarray:
    """What `codec.encode_text` gives, as int32."""
    opening, closing = _special_tokens(codec) if special_tokens else ([], [])
    return np.fromiter(chain(opening, chain.from_iterable(_stretches(text, codec)), closing), "<i4")


def encode_any_text(text: str, codec: Codec, *, special_tokens: bool) -> list[int]:
    if len(text) <= STRETCH:
        return codec.encode_text(text, special_tokens=special_tokens)
    return encode_long_text(text, codec, special_tokens=special_tokens).tolist()


def _stretches(text: str, codec: Codec) -> Iterator[list[int]]:
    # Each is read with a little of the one before, or some tokenizers would put a space in front of it.
    start = repeated = 0
    while cut := _next_cut(text, start + _AROUND + STRETCH, codec):
        yield codec.encode_text(text[start:cut], special_tokens=False)[repeated:]
        start = cut - _AROUND
        repeated = len(codec.encode_text(text[start:cut], special_tokens=False))
    yield codec.encode_text(text[start:], special_tokens=False)[repeated:]


def _next_cut(text: str, earliest: int, codec: Codec) -> int | None:
    """The edge of a word that no token spans."""
    for edge in _WORD_EDGE.finditer(text, earliest, earliest + _LONGEST_UNCUT):
        if (cut := edge.start()) == earliest + _LONGEST_UNCUT:
            break
        sides = [text[cut - _AROUND : cut], text[cut - _AROUND : cut + _AROUND]]
        before, across = codec.encode_texts(sides, special_tokens=False)
        if len(across) > len(before) and across[: len(before)] == before:
            return cut
    require(len(text) <= earliest + _LONGEST_UNCUT, f"a text has {_LONGEST_UNCUT:,} characters with no break; split it")
    return None


def _special_tokens(codec: Codec) -> tuple[list[int], list[int]]:
    """Those that the tokenizer puts before and after a text."""
    framed, bare = (codec.encode_text("a", special_tokens=special) for special in (True, False))
    start = framed.index(bare[0])
    return framed[:start], framed[start + len(bare) :]
