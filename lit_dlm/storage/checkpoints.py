"""Checkpoint files, whole or sharded.

A checkpoint is always one file, so one rename commits it. A sharded one has `Rows` in place of its large tensors,
and names a folder beside it in which each rank has put its rows of them. torch's own sharded format is not used,
because it is written in place and its index is a pickle. Its safetensors storage has none, but holds only tensors.
"""

import pickle
import zipfile
from collections.abc import Callable
from contextlib import suppress
from glob import escape
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lit_dlm.errors import UserError, first_line, require
from lit_dlm.storage.atomic import remove, replacing
from lit_dlm.storage.formats import CHECKPOINT_KEY
from lit_dlm.storage.integrity import checksum, damaged_record

SHARDS_KEY = "lit_dlm_shards"
ROWS_KEY = "rows_in_shards"
UNREADABLE = (RuntimeError, OSError, EOFError, pickle.UnpicklingError, zipfile.BadZipFile)


class Rows:
    """A tensor that lies in pieces along its first axis. Only the rows that are asked for are read."""

    def __init__(self, pieces: list[Tensor]) -> None:
        self._pieces = pieces
        self.shape = torch.Size([sum(map(len, pieces)), *pieces[0].shape[1:]])

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        parts = []
        for piece in self._pieces:
            parts.append(piece[max(0, start) : max(0, stop)])
            start, stop = start - len(piece), stop - len(piece)
        return torch.cat(parts)


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        torch.save(checkpoint, file)
    remove_shards(path, keep=checkpoint.get(SHARDS_KEY, {}).get("folder"))


def remove_unused_shards(path: Path) -> None:
    """All but those that the file on the disk names. If it cannot be read, all stay."""
    with suppress(UserError, *UNREADABLE):
        index = _read_index(path) if path.exists() else {}
        remove_shards(path, keep=index.get(SHARDS_KEY, {}).get("folder"))


def remove_shards(path: Path, keep: str | None = None) -> None:
    """Those of older checkpoints of this name, and what killed jobs left."""
    for folder in path.parent.glob(f"{escape(path.name)}.shards-*"):
        if folder.name != keep:
            with suppress(OSError):  # a network file system keeps files that are open; the next save tries again
                remove(folder)


def verify_checkpoint(path: Path) -> None:
    """Read all of it, with its shards, and compare the checksums."""
    try:
        _require_undamaged(path, damaged_record(path))
        index = _read_index(path)
        shards = index.get(SHARDS_KEY, {}) if isinstance(index, dict) else {}
        for number, expected in enumerate(shards.get("checksums", ())):  # The first release wrote none.
            file = shard_file(path.with_name(shards["folder"]), number)
            require(file.is_file(), f"{path} is not a whole lit-dlm checkpoint: its shard {file} is missing.")
            _require_undamaged(path, None if checksum(file) == expected else f"shard {file}")
    except UNREADABLE as error:
        raise UserError(f"{path} is not a whole lit-dlm checkpoint: {first_line(error)}") from error


def open_checkpoint(path: Path, *, verified: bool = True) -> dict[str, Any]:
    """With all tensors still on the disk. Those of a sharded checkpoint are `Rows`.

    Unless `verified`, the tensors are not read, and may be damaged.
    """
    if verified:
        verify_checkpoint(path)
    try:
        checkpoint = _read_index(path)
        ours = isinstance(checkpoint, dict) and CHECKPOINT_KEY in checkpoint
        require(ours, f"{path} is not a checkpoint that lit-dlm wrote.")
        return _attach_shards(checkpoint, path) if SHARDS_KEY in checkpoint else checkpoint
    except UNREADABLE as error:
        raise UserError(f"{path} is not a whole lit-dlm checkpoint: {first_line(error)}") from error


def assemble(value: Any) -> Any:
    """A part of an open checkpoint, with whole tensors in place of its `Rows`."""
    return replace_in(value, lambda item: isinstance(item, Rows), lambda rows: rows[:])


def _require_undamaged(path: Path, part: str | None) -> None:
    require(part is None, f"{path} is not a whole lit-dlm checkpoint: its {part} is damaged.")


def _read_index(path: Path) -> Any:
    _require_undamaged(path, damaged_record(path, skipping="/data/"))
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _attach_shards(index: dict[str, Any], path: Path) -> dict[str, Any]:
    shards = index.pop(SHARDS_KEY)
    folder, pieces = path.with_name(shards["folder"]), []
    for file in (shard_file(folder, shard) for shard in range(shards["count"])):
        require(file.is_file(), f"{path} is not a whole lit-dlm checkpoint: its shard {file} is missing.")
        try:
            with safe_open(file, "pt") as opened:
                pieces.append({key: opened.get_tensor(key) for key in opened.keys()})  # noqa: SIM118
        except SafetensorError as error:
            raise UserError(f"{path} is not a whole lit-dlm checkpoint: its shard {file} is damaged.") from error
    return replace_in(
        index,
        lambda value: isinstance(value, dict) and ROWS_KEY in value,
        lambda mark: Rows([piece[mark[ROWS_KEY]] for piece in pieces]),
    )


def shard_file(folder: Path, shard: int) -> Path:
    return folder / f"{shard:05d}.safetensors"


def replace_in(value: Any, matches: Callable[[Any], bool], replacement: Callable[[Any], Any]) -> Any:
    if matches(value):
        return replacement(value)
    if isinstance(value, dict):
        return {key: replace_in(item, matches, replacement) for key, item in value.items()}
    return [replace_in(item, matches, replacement) for item in value] if isinstance(value, list) else value
