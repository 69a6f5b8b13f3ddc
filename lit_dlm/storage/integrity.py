"""Reading stored files so that damage is an error, and never a default or a wrong number."""

import json
import zipfile
import zlib
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import Any

from lit_dlm.data.rows import checked_size
from lit_dlm.errors import UserError, first_line, require

MAX_JSON_BYTES = 1 << 30
_BLOCK = 1 << 22


def read_json(path: Path, keys: Collection[str] = ()) -> dict[str, Any]:
    """An object that has at least these keys."""
    require(path.stat().st_size <= MAX_JSON_BYTES, f"{path} has more than {MAX_JSON_BYTES:,} bytes.")
    try:
        checked_size(content := json.loads(path.read_bytes()), limit=MAX_JSON_BYTES)
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError | UserError) else first_line(error)
        raise UserError(f"{path} is damaged: {reason}.") from error
    require(isinstance(content, dict), f"{path} is damaged: it is not a JSON object.")
    for key in keys:
        require(key in content, f"{path} is damaged: it has no `{key}`.")
    return content


def checksum(path: Path) -> int:
    """CRC-32. A file is read once for as long as it stays as it is."""
    return _checksum(path, _version(path))


def damaged_record(archive: Path, *, skipping: str | None = None) -> str | None:
    """The first in a zip file whose CRC is wrong, of those whose names lack `skipping`. torch does not check them."""
    return _damaged_record(archive, skipping, _version(archive))


def _version(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@lru_cache(256)
def _checksum(path: Path, _: object) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            total = zlib.crc32(block, total)
    return total


@lru_cache(16)
def _damaged_record(archive: Path, skipping: str | None, _: object) -> str | None:
    with zipfile.ZipFile(archive) as opened:
        # torch writes 0 if it was told to compute none.
        for record in (one for one in opened.infolist() if one.CRC and not (skipping and skipping in one.filename)):
            try:
                with opened.open(record) as file:
                    while file.read(_BLOCK):
                        pass
            except zipfile.BadZipFile:
                return record.filename
    return None
