"""An answer's text as it grows. What has been handed out is never taken back."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lit_dlm.data.chat.codec import Codec
from lit_dlm.engine.row import Row, end_of_text

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class Update:
    """One piece of an answer.

    Attributes:
        text: What has become final, which may be nothing. The pieces join to the answer's `text`.
        drafted: Whether an accepted draft completed it.
        ahead: The open block after it: each token's text as it stands now, or None for a mask.
    """

    text: str
    drafted: bool
    ahead: tuple[str | None, ...]


class Stream:
    """Watches one row, and sends an `Update` for each new token, or for a pass that has added none."""

    def __init__(self, codec: Codec, stop_strings: Sequence[str], send: Callable[[Update], object]) -> None:
        self._codec, self._text, self._send = codec, SettledText(codec, stop_strings), send
        self._tokens_seen = self._characters_sent = 0

    def __call__(self, row: Row, ahead: Sequence[int | None]) -> None:
        shown = tuple(None if token is None else self._codec.decode([token]) for token in ahead)
        new = range(row.prompt_length + self._tokens_seen, len(row.tokens))
        if not new:
            self._send(Update("", False, shown))
        for index in new:
            is_last = index == new[-1]
            is_end = is_last and row.finish_reason
            piece = row.text()[self._characters_sent :] if is_end else self._text.add(row.tokens[index])
            self._tokens_seen, self._characters_sent = self._tokens_seen + 1, self._characters_sent + len(piece)
            self._send(Update(piece, index in row.drafted, shown if is_last else ()))


class SettledText:
    """Text from one token at a time, as far as it cannot become part of a stop string."""

    def __init__(self, codec: Codec, stop_strings: Sequence[str]) -> None:
        self._detokeniser, self._stop_strings, self._unsent = Detokeniser(codec), stop_strings, ""

    def add(self, token: int) -> str:
        text = self._unsent + self._detokeniser.add(token)
        begun = [size for stop in self._stop_strings for size in range(len(stop)) if text.endswith(stop[:size])]
        end = min(end_of_text(text, self._stop_strings), len(text) - max(begun, default=0))
        self._unsent = text[end:]
        return text[:end]


class Detokeniser:
    """Text from one token at a time. It decodes only the new tokens, behind those of the last piece as their context.

    The tokenizers library's `DecodeStream` works so too, but only for its own tokenizers.
    """

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._context, self._context_text, self._pending = list[int](), "", list[int]()

    def add(self, token: int) -> str:
        """The text that no later token can change any more."""
        self._pending.append(token)
        if self._may_join_bytes(token):
            return ""
        piece = self._codec.decode(self._context + self._pending)[len(self._context_text) :]
        if not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):  # perhaps half a character
            return ""
        self._context, self._context_text, self._pending = self._pending, self._codec.decode(self._pending), []
        return piece

    def _may_join_bytes(self, token: int) -> bool:
        """SentencePiece decodes a run of byte tokens as one, across special tokens, and one bad byte spoils it all."""
        name = self._codec.tokenizer.convert_ids_to_tokens(token)
        return name is None or token in self._codec.special_tokens or bool(_BYTE_TOKEN.fullmatch(name))
