"""One file of examples. An example is a chat document, or a window of plain text.

For N tokens in D documents and E examples, the file holds these little-endian arrays end to end:

    token ids [N] int32 | supervised [N] bool, for chat only | documents [D + 1] int64 | examples [E + 1] int64

The last two are offsets, into the tokens and into the documents.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from lit_dlm.data.token_cache.pieces import Pieces
from lit_dlm.errors import UserError


@dataclass(frozen=True)
class Shard:
    name: str
    tokens: int
    documents: int
    examples: int
    plain_text: bool
    digest: str  # of the tokens, which of them are supervised, and how they are divided

    def check(self, folder: Path) -> None:
        path = folder / self.name
        if not path.is_file() or path.stat().st_size != self._examples_at + 8 * (self.examples + 1):
            raise _damaged(path)

    def read(self, folder: Path, first: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Of a run of examples: token ids, flags, each document's length and each example's count of documents."""
        path = folder / self.name
        # Not mapped: a corpus has more shards than a process may keep open.
        try:
            with path.open("rb", buffering=0) as file:
                examples = _read(file, self._examples_at, "<i8", first, stop + 1)
                documents = _read(file, self._documents_at, "<i8", examples[0], examples[-1] + 1)
                span = documents[0], documents[-1]
                token_ids = _read(file, 0, "<i4", *span)
                flags = np.ones(len(token_ids), bool) if self.plain_text else _read(file, 4 * self.tokens, "?", *span)
        except (OSError, EOFError) as error:
            raise _damaged(path) from error
        return token_ids, flags, documents[1:] - documents[:-1], examples[1:] - examples[:-1]

    @property
    def _documents_at(self) -> int:
        return self.tokens * (4 if self.plain_text else 5)

    @property
    def _examples_at(self) -> int:
        return self._documents_at + 8 * (self.documents + 1)


class ShardWriter:
    """Tokens go straight to the disk. Only the documents' lengths wait in memory."""

    def __init__(self, file: IO[bytes], flags: IO[bytes]) -> None:
        self._file, self._flags = file, flags
        self._lengths: list[np.ndarray] = []
        self._digest = hashlib.sha256()
        self.tokens = 0

    def add(self, pieces: Pieces, chosen: np.ndarray, *, plain_text: bool) -> None:
        """Append the chosen ([P] bool) of these pieces, which are whole rows."""
        if not chosen.any():
            return
        tokens, lengths = np.repeat(chosen, pieces.lengths), pieces.lengths[chosen]
        self._file.write(pieces.token_ids[tokens].tobytes())
        if plain_text:
            # Neighbouring pieces of one row are one document again.
            opens_document = pieces.opens_row | ~np.r_[False, chosen[:-1]]
            lengths = np.add.reduceat(lengths, np.flatnonzero(opens_document[chosen]))
        else:
            self._flags.write(pieces.supervised[tokens].tobytes())
        self._lengths.append(lengths)
        self._digest.update(pieces.digests[chosen].tobytes())
        self.tokens += int(lengths.sum())

    def finish(self, name: str, window: int, *, plain_text: bool) -> Shard:
        """Write the index, and put the file in its place."""
        documents = np.r_[0, np.concatenate(self._lengths).cumsum()]
        documents, examples = pack(documents, window) if plain_text else (documents, np.arange(len(documents)))
        self._flags.seek(0)
        shutil.copyfileobj(self._flags, self._file)
        self._file.write(np.r_[documents, examples].astype("<i8").tobytes())
        publish(self._file, name)
        index = (hashlib.sha256(part.tobytes()).hexdigest() for part in (np.diff(documents), examples))
        digest = self._digest.hexdigest() + "".join(index)
        return Shard(name, self.tokens, len(documents) - 1, len(examples) - 1, plain_text, digest)


@contextmanager
def writing_shard(folder: Path) -> Iterator[ShardWriter]:
    with partial_file(folder, "shard") as file, TemporaryFile(dir=folder) as flags:
        yield ShardWriter(file, flags)


@contextmanager
def partial_file(folder: Path, name: str) -> Iterator[IO[bytes]]:
    """It is removed unless it is published. The name is fixed, so what a killed writer left is written over."""
    path = folder / f"{name}.partial"
    try:
        with path.open("wb") as file:
            yield file
    finally:
        path.unlink(missing_ok=True)


def publish(file: IO[bytes], name: str) -> None:
    """Rename a partial file once it would survive a loss of power."""
    file.flush()
    os.fsync(file.fileno())
    file.close()
    Path(file.name).replace(Path(file.name).with_name(name))


def pack(documents: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut the documents with these offsets every `window` tokens. Returns their new offsets, and the windows'."""
    window_edges = np.r_[0 : documents[-1] : window, documents[-1]]
    cuts = np.union1d(documents, window_edges)
    return cuts, np.flatnonzero(np.isin(cuts, window_edges))


def _read(file: IO[bytes], at: int, dtype: str, first: int, stop: int) -> np.ndarray:
    size = np.dtype(dtype).itemsize
    file.seek(at + size * int(first))
    content = b""
    while missing := size * int(stop - first) - len(content):
        if not (more := file.read(missing)):
            raise EOFError
        content += more
    return np.frombuffer(content, dtype)


def _damaged(path: Path) -> UserError:
    return UserError(f"the cached tokens in {path.name} are missing or damaged; delete {path.parent}")
