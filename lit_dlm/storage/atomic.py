"""Writes that a reader sees whole or not at all, also after a kill or a loss of power."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lit_dlm.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path beside `path`. The file or folder written there takes its place if all goes well."""
    partial, previous = leftovers(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        clear_up(path)
        try:
            yield partial
            flush(*partial.rglob("*"), partial)
            if path.is_dir():
                # A rename cannot replace a folder.
                path.rename(previous)
            partial.replace(path)
            flush(path.parent)
            remove(previous)
        finally:
            with suppress(OSError):
                remove(partial)


def leftovers(path: Path) -> tuple[Path, Path]:
    """Where `replacing` keeps the new version and the old one."""
    return path.with_name(f".{path.name}.partial"), path.with_name(f".{path.name}.previous")


def clear_up(path: Path) -> None:
    """After a `replacing` that was killed."""
    partial, previous = leftovers(path)
    if previous.exists() and not path.exists():
        previous.rename(path)  # the kill came between the two renames
    for leftover in (partial, previous):
        if leftover.exists():
            remove(leftover)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file and the system's reason, however a library has wrapped it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if (reason := _system_reason(error)) is None:
            raise
        raise UserError(f"Cannot write {path}: {reason}. What was stored before is unchanged.") from error


def flush(*paths: Path) -> None:
    """Wait until these files, or these folders' lists of names, are on the disk."""
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # some network file systems refuse this for folders
                raise
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _system_reason(error: BaseException | None) -> str | None:
    while error is not None:
        if isinstance(error, OSError) and error.errno:
            return os.strerror(error.errno)
        if from_rust := re.search(r"\(os error (\d+)\)", str(error)):
            return os.strerror(int(from_rust[1]))
        error = error.__cause__ or error.__context__
    return None
