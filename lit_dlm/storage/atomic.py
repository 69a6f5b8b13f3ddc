"""Writes that a reader sees whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path beside `path`. The file or folder written there takes its place if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, previous = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "previous"))
    _remove(partial)
    try:
        yield partial
        if path.is_dir():
            # A rename cannot replace a folder.
            _remove(previous)
            path.rename(previous)
        partial.replace(path)
        _remove(previous)
    finally:
        _remove(partial)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
