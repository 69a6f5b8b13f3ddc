"""Compiling the C files beside this one, and loading the result."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from ctypes import c_int, c_int64, c_void_p
from pathlib import Path

import torch  # noqa: F401  It loads the OpenMP library that the kernels call.

FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fPIC")
SOURCES = Path(__file__).parent
_ARGUMENTS = {
    "linear": [c_void_p, c_void_p, c_void_p, c_int64, c_int],
    "most_likely": [c_void_p, c_int64, c_int64, c_int64, c_void_p, c_void_p, c_int],
    "activations_size": [c_void_p, c_int64],
    "run_pass": [c_void_p, c_void_p, c_int64, c_int64, c_int],
}


def kernels() -> ctypes.CDLL:
    library = _build()
    if isinstance(library, str):
        raise RuntimeError(f"The CPU kernels could not be built: {library}")
    return library


def build_failure() -> str | None:
    """Why there are no kernels here, such as no C compiler, or a torch without OpenMP."""
    library = _build()
    return library if isinstance(library, str) else None


def check(status: int) -> None:
    """Raise what a kernel's `Status` stands for."""
    if status == 1:
        raise MemoryError("A CPU kernel could not allocate its scratch memory.")
    if status:
        raise IndexError("A CPU kernel was given an index that is out of bounds.")


@functools.cache
def _build() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS]
    try:
        name = f"{_fingerprint(compiler)}.so"
        with contextlib.suppress(OSError, RuntimeError):  # no home, or one that is full, read-only or not private
            return _load(compiler, _cache_folder() / name)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return _load(compiler, Path(folder, name))
    except subprocess.CalledProcessError as error:
        return f"{compiler[0]} failed: {' '.join(error.stderr.split())[:200]}"
    except OSError as error:
        return str(error)


def _fingerprint(compiler: list[str]) -> str:
    """Tells builds apart where machines share a home. The compiler's macros name its version and the CPU's features."""
    macros = sorted(_run(*compiler, "-dM", "-E", "-x", "c", os.devnull).splitlines())
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))]
    return hashlib.sha256(repr((compiler, macros, platform.libc_ver(), sources)).encode()).hexdigest()[:32]


def _cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lit_dlm_kernels")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if not hasattr(os, "getuid") or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"Other users could put code into {folder}.")
    return folder


def _load(compiler: list[str], path: Path) -> ctypes.CDLL:
    if not path.is_file():
        # The file appears whole or not at all, since other processes may be looking for it.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            built = Path(folder, path.name)
            _run(*compiler, "-shared", *map(str, sorted(SOURCES.glob("*.c"))), "-lm", "-o", str(built))
            with built.open("rb+") as file:
                os.fsync(file.fileno())
            built.replace(path)
    library = ctypes.CDLL(str(path))
    for name, arguments in _ARGUMENTS.items():
        getattr(library, name).argtypes = arguments
    library.activations_size.restype = c_int64
    return library


def _run(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
