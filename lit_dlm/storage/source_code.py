"""Which source code made a stored result. Our users edit it between runs."""

import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path

import lit_dlm
import lit_dlm_kernels

log = logging.getLogger(__name__)


def _hash_code() -> str:
    digest = hashlib.sha256()
    for package in (lit_dlm, lit_dlm_kernels):
        for file in sorted(file for file in Path(package.__path__[0]).rglob("*") if file.suffix in (".py", ".c")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


# Taken at import: the files may be edited while this code runs.
FINGERPRINT = _hash_code()


def warn_if_other(path: Path, fingerprints: Iterable[str | None]) -> None:
    """Of results that are kept. Most edits do not touch them, and hours of work would be lost by a refusal."""
    if any(fingerprint != FINGERPRINT for fingerprint in fingerprints):
        log.warning(f"{path} has results of other source code. For new ones, delete it or name another --output.")
