"""The whole judgement of a GPU in eight minutes: the tests, then the benchmarks.

While the tests run, side by side, other processes compile what the benchmarks need into Triton's and Inductor's
caches. The benchmarks then have the GPU to themselves. The report is written as it goes, so a cut run leaves one.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
TESTS = [  # the slowest first
    "tests/methods/test_compiling.py::test_inductor_with_activation_checkpointing_and_a_sliding_window",
    "tests/gpu",
    "tests/backbone/test_gpu_decoder.py",
    "tests/backbone/test_fused_loss.py",
    "tests/engine/test_launcher.py",
    "tests/engine/test_example.py",
    "tests/kernels",
]
# These need no GPU, and `make test-all` runs them.
LEFT_OUT = ["-k", "not (within_shared_memory or test_decoder_compile or test_cpu_kernels or test_torch_backend)"]
TEST_SHARE = 0.55  # of the time
GRACE = 10  # seconds for an interrupted process to write its summary
COMPILING_PARTS = [
    ["Qwen3-8B-steps", "Qwen3-8B-guidance", "Qwen3-8B-generation"],
    ["Qwen3-8B-variants", "attention", "split-kv"],
    ["Qwen3-8B-compiled-128"],
    ["Qwen3-8B-compiled-8192"],
    ["training-8B"],
    ["training"],
]


class Part:
    """A process, with its output in a file."""

    def __init__(self, log: Path, arguments: Sequence[str | Path]) -> None:
        self.log, self.was_cut = log, False
        paths = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]))
        # Inductor would start a pool of compilers in each.
        settings = {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=ROOT,
                env=os.environ | settings,
                start_new_session=True,
            )

    def signal(self, number: int) -> None:
        if self.process.poll() is None:
            self.was_cut = True
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    @property
    def problem(self) -> str | None:
        status = self.process.poll()
        return "ran out of time" if self.was_cut else f"ended with status {status}" if status else None


def wait(parts: Sequence[Part], deadline: float, report: Callable[[], None]) -> None:
    """Until all have ended. Those that outlast the deadline, or a Ctrl-C, are interrupted and then killed."""
    try:
        for end, number in ((deadline - GRACE, signal.SIGINT), (deadline, signal.SIGKILL)):
            while time.monotonic() < end and any(part.process.poll() is None for part in parts):
                time.sleep(1)
                report()
            for part in parts:
                part.signal(number)
    finally:
        for part in parts:
            part.signal(signal.SIGKILL)
            part.process.wait()
        report()


def describe(parts: Sequence[Part], table: Path) -> str:
    lines = "\n".join(part.log.read_text(errors="replace") for part in parts)
    outcomes = re.findall(r"^\[gw\d+\] \[ *\d+%\] (PASSED|FAILED|ERROR|SKIPPED) (.*?) *$", lines, re.MULTILINE)
    counts = ", ".join(f"{count} {name.lower()}" for name, count in Counter(x for x, _ in outcomes).items())
    problems = [f"- {outcome}: `{name}`" for outcome, name in outcomes if outcome in ("FAILED", "ERROR")]
    problems += [f"- {part.log.name}: {part.problem}" for part in parts if part.problem]
    figures = table.read_text(encoding="utf-8") if table.exists() else "None yet."
    return "\n\n".join(["## Tests", counts or "None yet.", "## Problems", "\n".join(problems) or "None.", figures])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--tune", action="store_true", help="Instead, tune the decoder's tiles and time them.")
    parser.add_argument("--minutes", type=float, default=8, help="What has not ended by then is stopped and named.")
    parser.add_argument("--tests", nargs="+", default=TESTS, help="In place of all that need a GPU.")
    parser.add_argument("--small", action="store_true", help="Small shapes, to see that it runs. Needs no GPU.")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/gpu-check"), help="A folder.")
    args = parser.parse_args()
    if not (args.small or torch.cuda.is_available()):
        parser.error("there is no CUDA device. With --small it runs on the CPU.")
    started, seconds, folder = time.monotonic(), 60 * args.minutes, args.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "figures.md").unlink(missing_ok=True)
    suite, parts = ["-m", "benchmarks", "gpu", *["--small"] * args.small], list[Part]()

    def report() -> None:
        (folder / "report.md").write_text(describe(parts, folder / "figures.md"), encoding="utf-8")

    print(f"The report grows in {folder / 'report.md'}.", flush=True)
    if not args.tune:
        workers = max(1, min(12, (os.cpu_count() or 1) - len(COMPILING_PARTS)))
        pytest = ["-m", "pytest", "-v", "--tb=short", "--gpu-check", f"--numprocesses={workers}", "--dist=worksteal"]
        pytest += ["--rootdir", str(ROOT), "--config-file", str(ROOT / "pyproject.toml"), *LEFT_OUT]
        parts.append(Part(folder / "tests.log", [*pytest, *args.tests]))
        compiling = [
            Part(folder / f"compiling-{i}.log", [*suite, "--compile-only", "--only", *names])
            for i, names in enumerate([] if args.small else COMPILING_PARTS)
        ]
        wait([*parts, *compiling], started + TEST_SHARE * seconds, report)
    # The benchmarks run even if a test has failed: time on a GPU is scarce.
    parts.append(Part(folder / "benchmarks.log", [*suite, *["--tune"] * args.tune, "--output", folder / "figures"]))
    wait(parts, started + seconds, report)
    print((folder / "report.md").read_text(encoding="utf-8"))
    print(f"That took {time.monotonic() - started:.0f} s.")
    sys.exit(any(part.problem for part in parts))


if __name__ == "__main__":
    main()
