"""Writing a checkpoint while training goes on."""

import copy
import secrets
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from lit_dlm import ranks
from lit_dlm.errors import UserError
from lit_dlm.storage.atomic import flush, writing
from lit_dlm.storage.checkpoints import (
    ROWS_KEY,
    SHARDS_KEY,
    remove_unused_shards,
    replace_in,
    shard_file,
    write_checkpoint,
)
from lit_dlm.storage.integrity import checksum


class Save:
    """Copies a checkpoint to the host, and writes it in a thread. All ranks make one, and later `finish` it.

    The thread never talks to another rank. Until the new checkpoint is whole on the disk, the old one stays.

    Args:
        shard_count: The first so many ranks hold the shards in order, and the others copies. None if whole.
    """

    def __init__(self, checkpoint: dict[str, Any], path: Path, shard_count: int | None = None) -> None:
        self._path, self._shard_count = path, shard_count
        self._rows: dict[str, Tensor] = {}
        self._written = Future[int | None]()
        if shard_count is not None:
            checkpoint = replace_in(checkpoint, lambda value: isinstance(value, DTensor), self._set_aside)
            # A name of its own, so that not even a straggler of a killed job can write into it.
            self._folder = path.with_name(ranks.on_first(lambda: f"{path.name}.shards-{secrets.token_hex(4)}"))
        self._index = _copy_to_host(checkpoint) if ranks.rank() == 0 else {}
        # A daemon, so that a second Ctrl-C need not wait for it.
        threading.Thread(target=self._write_and_report, daemon=True).start()

    @property
    def is_written(self) -> bool:
        """On this rank."""
        return self._written.done()

    def wait(self) -> None:
        """For this rank's thread alone, whatever comes of it."""
        self._written.exception()

    def finish(self) -> None:
        """Wait for all ranks, and raise what any of them met. Only now does a sharded checkpoint replace the old."""
        try:
            with ranks.together():
                own_checksum = self._written.result()
            if (count := self._shard_count) is not None:
                checksums = ranks.gather(own_checksum)[:count]
                self._index[SHARDS_KEY] = {"folder": self._folder.name, "count": count, "checksums": checksums}
                ranks.on_first(lambda: write_checkpoint(self._index, self._path))
        except UserError:
            ranks.on_first(lambda: remove_unused_shards(self._path))
            raise

    def _set_aside(self, tensor: DTensor) -> dict[str, str]:
        is_wanted = ranks.rank() < (self._shard_count or 0)
        key, rows = str(len(self._rows)), tensor.to_local().detach()
        self._rows[key] = rows.to("cpu", copy=True) if is_wanted else rows
        return {ROWS_KEY: key}

    def _write_and_report(self) -> None:
        try:
            self._written.set_result(self._write())
        except BaseException as error:
            self._written.set_exception(error)

    def _write(self) -> int | None:
        rows, self._rows = self._rows, {}
        if self._shard_count is None and ranks.rank() == 0:
            write_checkpoint(self._index, self._path)
        if ranks.rank() >= (self._shard_count or 0):
            return None
        with writing(self._path):
            self._folder.mkdir(parents=True, exist_ok=True)
            save_file(rows, file := shard_file(self._folder, ranks.rank()))
            flush(file, self._folder, self._folder.parent)
            return checksum(file)


def _copy_to_host(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy that the next step cannot change, in which tied weights are still one."""
    by_identity: dict[int, Any] = {}
    by_place: dict[Any, Tensor] = {}

    def note(tensor: Tensor) -> None:
        place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if place not in by_place:
            by_place[place] = tensor.detach().to("cpu", copy=True)
        by_identity[id(tensor)] = by_place[place]

    replace_in(checkpoint, lambda value: isinstance(value, Tensor), note)
    return copy.deepcopy(checkpoint, by_identity)
