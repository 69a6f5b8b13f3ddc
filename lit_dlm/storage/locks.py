"""Keeping two processes from writing the same result."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from lit_dlm.errors import UserError
from lit_dlm.storage.atomic import writing


@contextmanager
def exclusive(lock_file: Path, refusal: str, *, wait: bool = False) -> Iterator[None]:
    """The system frees the lock when its holder dies, so a dead job never blocks the next."""
    lock = FileLock(lock_file)
    with writing(lock_file.parent):
        try:
            lock.acquire(timeout=-1 if wait else 0)
        except Timeout:
            raise UserError(refusal) from None
    try:
        yield
    finally:
        lock.release()


def sole_writer(output: Path) -> AbstractContextManager[None]:
    """By a hidden file beside the output, which may itself be replaced."""
    return exclusive(output.with_name(f".{output.name}.lock"), f"Another process is writing {output}.")
