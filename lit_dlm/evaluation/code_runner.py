"""Running a generated program in a process of its own, with limits on time and memory.

This is no sandbox: the program has the user's files and network. The limits guard against accidents only.
"""

import math
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lit_dlm.errors import require

Outcome = Literal["passed", "failed", "timed_out", "out_of_memory"]

LARGEST_FILE = 2**26

# The child reports through a file, because a program that exits with 0 before its tests have run has not passed.
# The limit on CPU time ends an endless loop even if the parent is killed.
_CHILD = """
import os, resource, sys

program, report, memory, seconds, file_size = sys.argv[1:]
del sys.argv[1:]
write, leave, report = os.write, os._exit, os.open(report, os.O_WRONLY)
for kind, wanted in (("AS", memory), ("CPU", seconds), ("FSIZE", file_size), ("CORE", 0)):
    kind = getattr(resource, "RLIMIT_" + kind)
    hard = resource.getrlimit(kind)[1]
    limit = int(wanted) if hard == resource.RLIM_INFINITY else min(int(wanted), hard)
    resource.setrlimit(kind, (limit, limit))
bytearray(2**22)  # a limit that leaves no room at all would fail every program
write(report, b"started")
try:
    with open(program, "rb") as file:
        exec(compile(file.read(), "program.py", "exec"), {})
    write(report, b" passed")
except MemoryError:
    write(report, b" out_of_memory")
finally:
    leave(0)
"""


@dataclass(frozen=True)
class CodeRunner:
    """The limits of one program.

    Args:
        seconds: Of wall time, with the interpreter's start.
        memory_gb: Of address space.
    """

    seconds: float = 10.0
    memory_gb: float = 4.0

    def __post_init__(self) -> None:
        for name, limit in (("time", self.seconds), ("memory", self.memory_gb)):
            require(0 < limit < 1e9, f"The {name} limit for code must be above 0 and finite, not {limit}.")

    def run(self, program: str) -> Outcome:
        """A program passes if it reaches its end."""
        require(os.name == "posix", "Generated code can be limited only on a POSIX system.")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            source, report, home = (Path(folder, name) for name in ("program.py", "report", "home"))
            source.write_bytes(program.encode(errors="surrogatepass"))
            report.touch()
            home.mkdir()
            with report.open("rb") as reader:  # open already, in case the program deletes it
                in_time = self._wait_for(self._start(source, report, home))
                words = reader.read(64).split()
        require(
            words,
            f"Python cannot start here within {self.seconds:g} s and {self.memory_gb:g} GB, the limits for code.",
        )
        if words[-1] == b"passed":
            return "passed"
        if words[-1] == b"out_of_memory":
            return "out_of_memory"
        return "failed" if in_time else "timed_out"

    def _start(self, source: Path, report: Path, home: Path) -> subprocess.Popen[bytes]:
        limits = (int(self.memory_gb * 2**30), math.ceil(self.seconds) + 1, LARGEST_FILE)
        # Each BLAS thread reserves address space, and the order of sets should not decide a score.
        settings = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
        inherited = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        return subprocess.Popen(
            [sys.executable, "-B", "-c", _CHILD, str(source), str(report), *map(str, limits)],
            cwd=home,
            env={**inherited, **settings, "HOME": str(home), "TMPDIR": str(home)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def _wait_for(self, process: subprocess.Popen[bytes]) -> bool:
        """Whether it ended in time. Either way, it and the processes that it started are ended."""
        try:
            process.wait(self.seconds)
        except subprocess.TimeoutExpired:
            return False
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return True
