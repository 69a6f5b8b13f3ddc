"""An answer's text as it grows. What has been handed out is never taken back."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lit_dlm.data.codec import Codec
from lit_dlm.decoding.row import Row, end_of_text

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
        self._codec, self._stop_strings, self._send = codec, stop_strings, send
        self._special_ids = {i for i, token in codec.tokenizer.added_tokens_decoder.items() if token.special}
        self._tokens_seen = self._characters_sent = 0

    def __call__(self, row: Row, ahead: Sequence[int | None]) -> None:
        answer = row.tokens[row.prompt_length :]
        shown = tuple(None if token is None else self._codec.decode([token]) for token in ahead)
        if len(answer) == self._tokens_seen:
            self._send(Update("", False, shown))
        for count in range(self._tokens_seen + 1, len(answer) + 1):
            is_last = count == len(answer)
            text = row.text() if is_last and row.finish_reason else self._settled(answer[:count])
            piece = text[self._characters_sent :]
            self._tokens_seen, self._characters_sent = count, self._characters_sent + len(piece)
            self._send(Update(piece, row.prompt_length + count - 1 in row.drafted, shown if is_last else ()))

    def _settled(self, token_ids: list[int]) -> str:
        """As much of the text as no later token can change."""
        while token_ids and self._may_join_bytes(token_ids[-1]):
            token_ids.pop()
        text = self._codec.decode(token_ids).rstrip("\N{REPLACEMENT CHARACTER}")  # perhaps half a character
        begun = [size for stop in self._stop_strings for size in range(len(stop)) if text.endswith(stop[:size])]
        return text[: min(end_of_text(text, self._stop_strings), len(text) - max(begun, default=0))]

    def _may_join_bytes(self, token: int) -> bool:
        """SentencePiece decodes a run of byte tokens as one, across special tokens, and one bad byte spoils it all."""
        name = self._codec.tokenizer.convert_ids_to_tokens(token)
        return name is None or token in self._special_ids or bool(_BYTE_TOKEN.fullmatch(name))
