"""The file of results, which the same command continues and no other overwrites."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm_eval.utils import handle_non_serializable

from lit_dlm.data.readers.sources import open_source
from lit_dlm.errors import UserError, require
from lit_dlm.evaluation.harness.suite import Entry
from lit_dlm.evaluation.harness.tasks import find
from lit_dlm.storage.atomic import replacing
from lit_dlm.storage.integrity import read_json

FORMAT = "lit-dlm harness 1"


class Report:
    """`settings` is all that decides the results. `tasks` has those that are done."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self.settings = path, json.loads(_dump(settings))
        self.tasks: dict[str, Any] = self._read() if path.exists() else {}

    def write(self, **summary: Any) -> None:
        with replacing(self.path) as partial:
            partial.write_text(_dump({"format": FORMAT, **summary, "settings": self.settings, "tasks": self.tasks}))

    def _read(self) -> dict[str, Any]:
        try:
            stored = read_json(self.path)
            require(stored["format"] == FORMAT, "another format")
            settings, tasks = dict(stored["settings"]), dict(stored["tasks"])
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{self.path} exists, and is not a result of `harness`: name another --output.") from error
        changed = ", ".join(key for key in self.settings | settings if settings.get(key) != self.settings.get(key))
        require(not changed, f"{self.path} holds a result that differs in {changed}: name another --output.")
        return tasks


def describe(name: str, entry: Entry) -> dict[str, Any]:
    """An entry by what its files hold, wherever they lie. Which metric is shown changes no result."""
    described = {key: value for key, value in asdict(entry).items() if value is not None and key != "metric"}
    described |= {key: open_source(described[key]).digest() for key in ("source", "fewshot_source") if key in described}
    if name.endswith((".yaml", ".yml")):
        described["task_file"] = find(name, entry).cfg
    return described


def _dump(value: Any) -> str:
    return json.dumps(value, default=handle_non_serializable)
