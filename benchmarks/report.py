"""The table and the JSON of a run."""

import json
import platform
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from datetime import date
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.measuring import Comparison

HEADER = "| Work | Against | Ours | Theirs | Ratio (least–most) | Target | Note |\n|---|---|---|---|---|---|---|"


def environment(device: torch.device) -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
    installed = {package.name: package.version for package in metadata.distributions()}
    return {
        "date": date.today().isoformat(),
        "cpu": f"{cpu}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
        **({"gpu": torch.cuda.get_device_name(device)} if device.type == "cuda" else {}),
        "python": platform.python_version(),
        **{name: installed[name] for name in ("torch", "transformers", "triton") if name in installed},
    }


def table_row(row: Comparison) -> str:
    ours, theirs = (f"{_figure(statistics.median(samples))} {row.unit}" for samples in (row.ours, row.theirs))
    spread = f" ({min(row.ratios):.2f}–{max(row.ratios):.2f})" if len(row.ratios) > 1 else ""
    target = f"≤ {row.at_most}" if row.at_most else f"≥ {row.at_least}" if row.at_least else ""
    target += ", missed" if row.met is False else ""
    return f"| {row.work} | {row.peer} | {ours} | {theirs} | {row.ratio:.2f}×{spread} | {target} | {row.note} |"


def write_report(stem: Path, rows: Sequence[Comparison], failures: dict[str, str], device: torch.device) -> None:
    found = environment(device)
    records = [{**asdict(row), "ratio": row.ratio, "met": row.met} for row in rows]
    stem.parent.mkdir(parents=True, exist_ok=True)
    document = {"environment": found, "comparisons": records, "failures": failures}
    Path(f"{stem}.json").write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    lines = ["; ".join(f"{key}: {value}" for key, value in found.items()), "", HEADER, *map(table_row, rows), ""]
    lines += [f"Failed: {name}: {cause}" for name, cause in failures.items()]
    Path(f"{stem}.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
