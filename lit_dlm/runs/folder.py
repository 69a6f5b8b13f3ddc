"""A run's folder. The same experiment resumes in it, and no other is ever written there."""

import json
import logging
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from lit_dlm.errors import UserError, require
from lit_dlm.runs.experiment import complete_experiment
from lit_dlm.storage import formats, source_code
from lit_dlm.storage.atomic import clear_up, leftovers, replacing, writing
from lit_dlm.storage.checkpoints import open_checkpoint, remove_unused_shards
from lit_dlm.storage.formats import CONFIG_FILE, LOG_FOLDER, RECORD_FILE
from lit_dlm.storage.integrity import read_json
from lit_dlm.storage.locks import exclusive

log = logging.getLogger(__name__)

#: Of how rows become tokens. A run whose record has none keeps the first release's, or it could not resume.
DATA_VERSION = 2


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def claim(cls, path: Path, experiment: Mapping[str, Any], *, named: bool) -> "RunFolder":
        """The folder of this experiment: `path` or, unless the user named it, the first of `path-2`, … to fit.

        `experiment` is a flat mapping of everything that decides the result.
        """
        experiment = json.loads(json.dumps(experiment))
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        if (path / RECORD_FILE).exists() and cls(path)._obstacle(experiment) is None:
            return cls(path)  # without a lock, so that a finished run may be read-only
        with exclusive(path.parent / ".claim.lock", "", wait=True):
            run, obstacle = cls(path), cls(path)._obstacle(experiment)
            if obstacle is not None:
                require(not named, f"{path} {obstacle}: set trainer.default_root_dir to a new folder.")
                numbered = (cls(path.with_name(f"{path.name}-{number}")) for number in count(2))
                run = next(other for other in numbered if other._obstacle(experiment) is None)
                log.info(f"{path} {obstacle}, so this one is in {run.path}.")
            if not (run.path / RECORD_FILE).exists():
                versions = {"format_version": formats.FORMAT_VERSION, "data_version": DATA_VERSION}
                run._write({**versions, "experiment": experiment, "code": []})
        return run

    @classmethod
    def first_released(cls, path: Path, *, named: bool) -> list["RunFolder"]:
        """Those that `claim` would try, and that the first release began."""
        numbered = () if named else (path.with_name(f"{path.name}-{number}") for number in count(2))
        runs = map(cls, [path, *takewhile(Path.exists, numbered)])
        return [run for run in runs if (run.path / RECORD_FILE).is_file() and "data_version" not in run._read()]

    def holds(self, experiment: Mapping[str, Any]) -> bool:
        return self._obstacle(json.loads(json.dumps(experiment))) is None

    @property
    def model(self) -> Path:
        return self.path / formats.MODEL_FOLDER

    @property
    def checkpoint(self) -> Path:
        return self.path / formats.LAST_CHECKPOINT

    @property
    def model_step(self) -> int:
        """How many steps the weights in `model/` have had, or 0."""
        return formats.saved_step(self.model)

    def checkpoint_step(self) -> int:
        """The step from which the run would resume, or 0."""
        try:
            return open_checkpoint(self.checkpoint)["global_step"] if self.checkpoint.is_file() else 0
        except UserError as error:
            raise UserError(f"{str(error).rstrip('.')}. Restore it, or move it away to train from step 0.") from error

    def stopped_at(self) -> int | None:
        """The step at which a callback, such as `EarlyStopping`, ended the run."""
        record = self._read()
        if "stopped_at" in record or not (self.model_step and self.checkpoint.is_file()):
            return record.get("stopped_at")
        # Records of the first release lack the entry. There, `EarlyStopping` has left its verdict in the checkpoint.
        with suppress(UserError):
            if any(
                state.get("stopping_reason")
                for state in open_checkpoint(self.checkpoint, verified=False)["callbacks"].values()
            ):
                return self.model_step
        return None

    def record_stop(self, step: int) -> None:
        self._write({**self._read(), "stopped_at": step})

    def code_has_changed(self) -> bool:
        return any(entry["fingerprint"] != source_code.FINGERPRINT for entry in self._read()["code"])

    def record_start(self, step: int, config: str) -> None:
        record = self._read()
        entry = {"from_step": step, "fingerprint": source_code.FINGERPRINT, "version": formats.package_version()}
        code = [*(old for old in record["code"] if old["from_step"] < step), entry]
        self._write({**record, "code": code, "stopped_at": self.stopped_at()})
        with replacing(self.path / CONFIG_FILE) as partial:
            partial.write_text(config, encoding="utf-8")

    def give_up(self) -> None:
        """For a run that failed before its first step, so that the corrected command finds the folder free."""
        if self.checkpoint.parent.exists() or self.model.exists():
            return  # an earlier job got further, and without the record its files would pass for a stranger's
        shutil.rmtree(self.path / LOG_FOLDER, ignore_errors=True)
        for name in (CONFIG_FILE, RECORD_FILE):
            (self.path / name).unlink(missing_ok=True)

    def tidy(self) -> None:
        """Remove what killed jobs left, which may take the room that the next save needs. The lock must be held."""
        with writing(self.path):
            for path in (self.model, self.checkpoint):
                clear_up(path)
        remove_unused_shards(self.checkpoint)

    def tidy_if_idle(self) -> None:
        """For a finished run, which may be read-only or in use."""
        if any(path.exists() for path in leftovers(self.model)):
            with suppress(UserError), self.locked():
                self.tidy()

    def locked(self, *, wait: bool = False) -> AbstractContextManager[None]:
        return exclusive(self.path / ".lock", f"Another process is training in {self.path}.", wait=wait)

    def _obstacle(self, experiment: Mapping[str, Any]) -> str | None:
        if not (self.path / RECORD_FILE).exists():
            # A scheduler may have put its logs there first.
            ours = (formats.MODEL_FOLDER, "checkpoints", CONFIG_FILE, LOG_FOLDER)
            taken = self.path.is_file() or any((self.path / name).exists() for name in ours)
            return "holds files that are not from a lit-dlm run" if taken else None
        stored = complete_experiment(self._read()["experiment"], self.path / CONFIG_FILE, experiment)
        changes = [
            f"{key} ({stored.get(key)}, now {experiment.get(key)})"
            for key in {**experiment, **stored}
            if stored.get(key) != experiment.get(key)
        ]
        return f"holds a run with another {', '.join(changes[:3])}" if changes else None

    def _read(self) -> dict[str, Any]:
        return read_json(self.path / RECORD_FILE, ["experiment", "code"])

    def _write(self, record: Mapping[str, Any]) -> None:
        with replacing(self.path / RECORD_FILE) as partial:
            partial.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
