"""One file of examples. An example is a chat document, perhaps with `branches`, or a window of plain text.

For N tokens in D documents and E examples, the file holds these little-endian arrays end to end:

    token ids [N] int32 | supervised [N] bool, for chat only | documents [D + 1] int64 | examples [E + 1] int64

The last two are offsets, into the tokens and into the documents. Then comes a CRC-32 of each 4 KiB of all that, so
that whatever is read can be checked without reading the rest.
"""

import hashlib
import os
import shutil
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from lit_dlm.data.token_cache.pieces import TokenRow
from lit_dlm.errors import UserError

BLOCK = 4096


@dataclass(frozen=True)
class Shard:
    folder: Path
    name: str
    tokens: int
    documents: int
    examples: int
    plain_text: bool
    digest: str  # of the tokens, which of them are supervised, and how they are divided
    has_checksums: bool = False  # The first release wrote none.

    def check(self, *, whole: bool) -> None:
        """Its size, and perhaps all of its content."""
        path, checksums = self.folder / self.name, 4 * -(-self._end // BLOCK) * self.has_checksums
        if not path.is_file() or path.stat().st_size != self._end + checksums:
            raise _damaged(path)
        if whole:
            self.read(0, self.examples)

    def read(self, first: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Of a run of examples: token ids, flags, each document's length and each example's count of documents."""
        path = self.folder / self.name
        # Not mapped: a corpus has more shards than a process may keep open. The default buffer can be megabytes.
        try:
            with path.open("rb", buffering=4096) as file:
                examples = self._read(file, self._examples_at, "<i8", first, stop + 1)
                documents = self._read(file, self._documents_at, "<i8", examples[0], examples[-1] + 1)
                span = documents[0], documents[-1]
                token_ids = self._read(file, 0, "<i4", *span)
                flags = (
                    np.ones(len(token_ids), bool) if self.plain_text else self._read(file, 4 * self.tokens, "?", *span)
                )
        except (OSError, ValueError) as error:
            raise _damaged(path) from error
        return token_ids, flags, documents[1:] - documents[:-1], examples[1:] - examples[:-1]

    def _read(self, file: IO[bytes], at: int, dtype: str, first: int, stop: int) -> np.ndarray:
        size = np.dtype(dtype).itemsize
        start, end = at + size * int(first), at + size * int(stop)
        file.seek(aligned := start - start % BLOCK)
        blocks = file.read(min(end + -end % BLOCK, self._end) - aligned)
        if self.has_checksums:
            file.seek(self._end + 4 * (aligned // BLOCK))
            if file.read(len(found := _checksums(blocks))) != found:
                raise ValueError("a checksum differs")
        return np.frombuffer(blocks, dtype, int(stop - first), start - aligned)

    @property
    def _end(self) -> int:
        return self._examples_at + 8 * (self.examples + 1)

    @property
    def _documents_at(self) -> int:
        return self.tokens * (4 if self.plain_text else 5)

    @property
    def _examples_at(self) -> int:
        return self._documents_at + 8 * (self.documents + 1)


def write_shard(path: Path, rows: Iterable[TokenRow], window: int) -> Shard | None:
    """None if there are no rows. Tokens go straight to the disk. Only the documents' lengths wait in memory."""
    if (first := next(rows := iter(rows), None)) is None:
        return None
    lengths, digest, plain_text = array("q", [0]), hashlib.sha256(), first[0].plain_text
    with written_whole(path) as file, TemporaryFile(dir=path.parent) as flags:
        for row in chain([first], rows):
            file.writelines(piece.token_ids for piece in row)
            digest.update(b"".join(piece.digest.to_bytes(8, "little") for piece in row))
            if plain_text:  # The pieces of one row are one document again.
                lengths.append(sum(piece.length for piece in row))
            else:
                lengths.extend(piece.length for piece in row)
                flags.writelines(piece.supervised for piece in row)
        documents = np.cumsum(lengths)
        documents, examples = pack(documents, window) if plain_text else (documents, np.arange(len(documents)))
        flags.seek(0)
        shutil.copyfileobj(flags, file)
        file.write(np.r_[documents, examples].astype("<i8").tobytes())
        file.seek(0)
        file.write(b"".join(map(_checksums, iter(lambda: file.read(1024 * BLOCK), b""))))
    index = "".join(hashlib.sha256(part.tobytes()).hexdigest() for part in (np.diff(documents), examples))
    counts = int(documents[-1]), len(documents) - 1, len(examples) - 1
    return Shard(path.parent, path.name, *counts, plain_text, digest.hexdigest() + index, has_checksums=True)


@contextmanager
def written_whole(path: Path) -> Iterator[IO[bytes]]:
    """A file that gets its name only once it would survive a loss of power."""
    partial = path.with_suffix(".partial")  # The name is fixed, so what a killed writer left is written over.
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def pack(documents: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut the documents with these offsets every `window` tokens. Returns their new offsets, and the windows'."""
    window_edges = np.r_[0 : documents[-1] : window, documents[-1]]
    cuts = np.union1d(documents, window_edges)
    return cuts, np.flatnonzero(np.isin(cuts, window_edges))


def _checksums(blocks: bytes) -> bytes:
    starts = range(0, len(blocks), BLOCK)
    return b"".join(zlib.crc32(blocks[start : start + BLOCK]).to_bytes(4, "little") for start in starts)


def _damaged(path: Path) -> UserError:
    return UserError(f"the cached tokens in {path.name} are missing or damaged; delete {path.parent}")
