"""One encoder's MTEB results, in a JSON file that is only ever added to."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from lit_dlm.errors import require
from lit_dlm.evaluation.results import strict_json
from lit_dlm.storage.atomic import replacing
from lit_dlm.storage.integrity import read_json

FORMAT = "lit-dlm mteb 1"
_REMEDY = "give another --output, or delete it"


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._content = _read(path) if path.exists() else {"format": FORMAT, "encoder": None, "tasks": {}, "means": []}
        self.tasks: dict[str, dict[str, Any]] = self._content["tasks"]

    def claim(self, encoder: Mapping[str, Any]) -> None:
        """Refuse a file that another encoder has written to."""
        stored = self._content["encoder"] = self._content["encoder"] or encoder
        require(
            stored["fingerprint"] == encoder["fingerprint"],
            f"{self.path} holds the results of another model or other settings ({stored['model']} as it was then, "
            f"in {stored['dtype']}, at max_length {stored['max_length']}): {_REMEDY}.",
        )

    def has(self, name: str, definition: Mapping[str, Any]) -> bool:
        """Whether the task is finished. One of this name that was run on other data is refused."""
        if name not in self.tasks:
            return False
        for key, value in definition.items():
            stored = self.tasks[name].get(key)
            require(stored == value, f"{self.path} holds {name} with the {key} {stored}, not {value}: {_REMEDY}.")
        return True

    def add(self, name: str, entry: dict[str, Any]) -> None:
        self.tasks[name] = entry
        self._save()

    def means(self, names: Sequence[str]) -> dict[str, Any]:
        """As in Efficient-DLM's Table 4, the overall mean weights the categories equally, not the tasks."""
        scores = defaultdict(list)
        for name in names:
            scores[self.tasks[name]["category"]].append(self.tasks[name]["score"])
        categories = {category: fmean(values) for category, values in scores.items()}
        means = {"tasks": sorted(names), "categories": categories, "overall": fmean(categories.values())}
        # Each choice of tasks keeps its own means, so that one more task does not replace a suite's.
        if all(earlier["tasks"] != means["tasks"] for earlier in self._content["means"]):
            self._content["means"].append(means)
            self._save()
        return means

    def _save(self) -> None:
        with replacing(self.path) as partial:
            partial.write_text(json.dumps(strict_json(self._content), indent=1) + "\n")


def _read(path: Path) -> dict[str, Any]:
    try:
        content = read_json(path)
    except ValueError:
        content = {}
    require(
        isinstance(content, dict)
        and content.get("format") == FORMAT
        and content.keys() >= {"encoder", "tasks", "means"},
        f"{path} exists, and is not a result of this command: give another --output.",
    )
    return content
