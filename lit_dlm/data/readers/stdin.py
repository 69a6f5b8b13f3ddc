"""Standard input as a file. It can be read only once, and a source is opened many times."""

import hashlib
import os
import shutil
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

from lit_dlm.data.readers.files import FORMATS, reading
from lit_dlm.errors import SharedError, UserError, require

NAME = "standard input"


def is_stdin(name: str) -> bool:
    return name in ("-", "/dev/stdin") or name.startswith("stdin:")


def stdin_format(name: str) -> str:
    suffix = "." + (name.partition(":")[2].lower() if ":" in name else "jsonl")
    require(suffix in FORMATS, f"{name}: write - for JSON, or stdin: and one of {', '.join(s[1:] for s in FORMATS)}")
    return FORMATS[suffix]


def require_one_process(processes: int = 1) -> None:
    """The environment knows of the other ranks before they have met."""
    launched = (int(os.environ.get(name) or 1) for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
    if (count := max(processes, *launched)) > 1:
        raise SharedError(f"{NAME} reaches only one of the {count} ranks; save the data to a file, or use one device")


def stdin_copy() -> tuple[Path, bytes]:
    """A file that lasts as long as this process, and its SHA-256."""
    if sys.stdin is None or sys.stdin.isatty():
        raise UserError(f"nothing is piped into {NAME}; pipe the data in, or name a file")
    return _copy(sys.stdin)[1:]


@cache
def _copy(stream: TextIO) -> tuple[TemporaryDirectory[str], Path, bytes]:
    with reading(NAME):
        folder = TemporaryDirectory(prefix="lit_dlm-stdin-")
        with (path := Path(folder.name, "data")).open("w+b") as file:
            shutil.copyfileobj(stream.buffer, file)
            file.seek(0)
            return folder, path, hashlib.file_digest(file, "sha256").digest()
