"""From an answer's tokens to the parts of its message."""

from collections.abc import Sequence

from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.chat.replies import Part, ReplyReader, SchemaReader
from lit_dlm.engine.row import answer_text
from lit_dlm.engine.streaming import SettledText


class Reading:
    """`codec` shows the markers that `reader` needs. Without a reader all text is content.

    `follows` is the prompt's last token, if the answer goes on with its text.
    """

    def __init__(
        self, codec: Codec, stop_strings: Sequence[str], reader: ReplyReader | SchemaReader | None, follows: int | None
    ) -> None:
        self._codec, self._stop_strings, self._reader = codec, stop_strings, reader
        self._text, self._characters, self._tokens = SettledText(codec, stop_strings), 0, list[int]()
        self._follows = follows
        self.parts: list[Part] = []

    def add(self, token_ids: Sequence[int], *, is_last: bool) -> list[Part]:
        """The parts that have become final."""
        self._tokens += token_ids
        if is_last:
            text = answer_text(self._codec, self._tokens, self._stop_strings)[self._characters :]
        else:
            text = "".join(map(self._text.add, token_ids))
        self._characters += len(text)
        if text and self._follows is not None:
            # SentencePiece drops the space before a text's first word.
            pair, decode, self._follows = [self._follows, self._tokens[0]], self._codec.decode, None
            text = " " * (decode(pair) == f"{decode(pair[:1])} {decode(pair[1:])}") + text
        new = self._reader.read(text, is_last) if self._reader else [Part("content", text)] * bool(text)
        self.parts += new
        return new

    def finish(self, token_ids: Sequence[int]) -> list[Part]:
        """With the whole answer, of which it may have seen the start."""
        return self.add(token_ids[len(self._tokens) :], is_last=True)
