"""Tokenised sources on disk: one Arrow file each, memory-mapped, named for all that went into it."""

import hashlib
import json
import os
from array import array
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from filelock import FileLock

from lit_dlm.data.codec import Codec
from lit_dlm.data.sources import Source
from lit_dlm.data.tokenising import Lengths, Piece, Report, tokenise
from lit_dlm.errors import UserError, require

# Raise this with any change to how rows become tokens, or to the file's layout.
CACHE_VERSION = 1


class TokenFile:
    """P pieces of N tokens in all. The arrays are views of the file, which is one record batch."""

    def __init__(self, path: Path) -> None:
        self.path = path
        pieces = pa.ipc.open_stream(pa.memory_map(str(path))).read_next_batch()
        self.report = Report(**json.loads(pieces.schema.metadata[b"report"]))
        self.token_ids: np.ndarray = pieces["token_ids"].values.to_numpy()  # [N] int32
        self.supervised: np.ndarray = pieces["supervised"].values.to_numpy().view(bool)  # [N]
        self.offsets: np.ndarray = pieces["token_ids"].offsets.to_numpy()  # [P + 1] into the tokens
        self.rows: np.ndarray = pieces["row"].to_numpy()  # [P] the source row of each piece
        self.digests: np.ndarray = pieces["digest"].to_numpy()  # [P] uint64, of its tokens and flags

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        # Another process maps the file, rather than being sent a copy.
        return TokenFile, (self.path,)


def default_cache_dir() -> str:
    return os.environ.get("LIT_DLM_CACHE") or "~/.cache/lit_dlm"


def cached_tokens(source: Source, codec: Codec, lengths: Lengths, cache_dir: str) -> TokenFile:
    """Tokenise unless it has been done. Of several ranks, one does the work and the others wait."""
    content = source.digest()
    key = [CACHE_VERSION, content, codec.fingerprint, lengths.max_length, lengths.window, lengths.overlong]
    folder = Path(cache_dir).expanduser()
    path = folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.arrow"
    try:
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")), TemporaryDirectory(".partial", dir=folder) as scratch:
                if not path.exists():
                    report = Report()
                    written = _write(tokenise(source, codec, lengths, report), report, Path(scratch))
                    require(source.digest() == content, f"{source.name} changed while it was read; run again")
                    written.replace(path)
    except OSError as error:
        raise UserError(
            f"the token cache in {folder} cannot be written ({error.strerror or error}); "
            "set --data.cache_dir or LIT_DLM_CACHE to another folder"
        ) from error
    try:
        return TokenFile(path)
    except (OSError, StopIteration, pa.ArrowException) as error:
        raise UserError(f"the cached tokens of {source.name} cannot be read; delete {path}") from error


def _write(pieces: Iterable[Piece], report: Report, scratch: Path) -> Path:
    # The tokens pass through plain files, so that one contiguous array is written without being in memory.
    offsets, rows, digests = array("q", [0]), array("q"), array("Q")
    with (scratch / "token_ids").open("wb") as id_file, (scratch / "supervised").open("wb") as flag_file:
        for piece in pieces:
            ids, flags = array("i", piece.token_ids).tobytes(), bytes(piece.supervised)
            id_file.write(ids)
            flag_file.write(flags)
            offsets.append(offsets[-1] + len(flags))
            rows.append(piece.row)
            digests.append(int.from_bytes(hashlib.blake2b(ids + flags, digest_size=8).digest(), "little"))

    def lists(name: str, dtype: type) -> pa.Array:
        values = np.memmap(scratch / name, dtype, mode="r")
        return pa.LargeListArray.from_arrays(np.asarray(offsets), pa.array(np.asarray(values)))

    columns = {
        "token_ids": lists("token_ids", np.int32),
        "supervised": lists("supervised", np.uint8),  # Arrow's booleans are bits, which numpy cannot view.
        "row": np.asarray(rows),
        "digest": np.asarray(digests),
    }
    batch = pa.record_batch(columns, metadata={"report": json.dumps(asdict(report))})
    path = scratch / "pieces.arrow"
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, batch.schema) as writer:
        writer.write_batch(batch)
    return path
