"""A suite's average, and the table on the terminal."""

from collections.abc import Iterator, Mapping
from numbers import Real
from statistics import fmean
from typing import Any

from tabulate import tabulate

from lit_dlm.errors import require
from lit_dlm.evaluation.harness.suite import Entry

#: Each figure's heading and format.
COLUMNS = {
    "tpf": ("TPF", ".2f"),
    "tokens_per_second": ("tokens/s", ".1f"),
    "tau": ("τ", ".2f"),
    "speed_up": ("speed-up", ".2f"),
    "decode_speed_up": ("in decoding", ".2f"),
    "cut_off": ("cut off", ".0%"),
    "prompts_cut": ("prompts cut", "d"),
    "programs_timed_out": ("timed out", "d"),
    "programs_out_of_memory": ("out of memory", "d"),
}
COUNTS = ("prompts_cut", "programs_timed_out", "programs_out_of_memory")  # shown only if there are any


def average(entries: Mapping[str, Entry], results: Mapping[str, Any]) -> dict[str, float]:
    """Every task weighs the same. Speeds are over those that generate, and `score` needs a metric of each."""
    means = {}
    if all(entry.metric and entry.is_graded for entry in entries.values()):
        means["score"] = fmean(_chosen(name, entry, results[name]) for name, entry in entries.items())
    for key in COLUMNS:
        values = [results[name]["figures"][key] for name in entries if key in results[name]["figures"]]
        if values and key not in COUNTS:
            means[key] = fmean(values)
    return means


def table(entries: Mapping[str, Entry], results: Mapping[str, Any], means: Mapping[str, float]) -> str:
    rows = [row for name, entry in entries.items() for row in _rows(name, entry, results[name])]
    if means:
        score = _number(means["score"]) if "score" in means else ""
        rows.append(([f"average of {len(entries)}", "", "", score, ""], means))
    shown = [key for key in COLUMNS if any(own.get(key) if key in COUNTS else key in own for _, own in rows)]
    lines = [["task", "metric", "examples", "value", "± s.e.", *(COLUMNS[key][0] for key in shown)]]
    lines += [
        [*cells, *(format(own[key], COLUMNS[key][1]) if key in own else "" for key in shown)] for cells, own in rows
    ]
    return tabulate(
        lines, "firstrow", "plain", disable_numparse=True, colglobalalign="right", colalign=("left", "left")
    )


def _rows(name: str, entry: Entry, result: Mapping[str, Any]) -> Iterator[tuple[list[str], Mapping[str, float]]]:
    metrics = result["metrics"]
    if entry.is_graded and not metrics and len(result.get("parts", ())) > 1:
        for part, own in result["parts"].items():
            yield from _rows(part, entry, own)
        return
    if entry.metric and entry.is_graded:
        _chosen(name, entry, result)
    keys = [key for key in metrics if "_stderr," not in key and entry.metric in (None, key)]
    for index, key in enumerate(keys or [""]):
        values = (metrics.get(key, ""), metrics.get(key.replace(",", "_stderr,", 1), ""))
        cells = [name, key.removesuffix(",none"), f"{result['examples']:,}", *map(_number, values)]
        yield cells, {} if index else result["figures"]


def _chosen(name: str, entry: Entry, result: Mapping[str, Any]) -> float:
    known = [key for key in result["metrics"] if "_stderr," not in key]
    require(entry.metric in known, f"{name} has no metric {entry.metric!r}. It has: {'; '.join(known) or 'none'}.")
    return result["metrics"][entry.metric]


def _number(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, Real) else str(value)
