"""Choosing one of mteb's tasks, and running it."""

import hashlib
import json
import math
from dataclasses import asdict
from typing import Any

import mteb
from mteb.abstasks.aggregated_task import AbsTaskAggregate

from lit_dlm.errors import UserError, first_line, require
from lit_dlm.evaluation.mteb.files import Folder, read_split
from lit_dlm.evaluation.mteb_encoder import MTEBEncoder


class Task:
    """Local files are read at once, so that a broken one does not wait for the model or the other tasks."""

    def __init__(self, name: str, *, languages: list[str], splits: list[str], folder: Folder | None = None) -> None:
        task = self._task = _find(name, languages, splits)
        self.name: str = task.metadata.name
        self.folder = folder
        if folder is None:
            data = f"hub:{task.metadata.dataset['path']}@{task.metadata.dataset['revision']}"
        else:
            require(
                len(task.hf_subsets) == len(task.eval_splits) == 1,
                f"Local files stand for one subset and split, but {name} has {len(task.hf_subsets)} and "
                f"{len(task.eval_splits)}: choose with --languages and --splits.",
            )
            task.dataset = {task.hf_subsets[0]: read_split(task, folder, task.eval_splits[0])}
            task.data_loaded = True
            rows = json.dumps(task.dataset, default=lambda table: table.to_dict())
            data = f"local:{hashlib.sha256(rows.encode()).hexdigest()[:16]}"
        #: What decides the score, besides the encoder.
        self.definition = {"data": data, "splits": sorted(task.eval_splits), "subsets": sorted(task.hf_subsets)}

    def run(self, encoder: MTEBEncoder, batch_size: int) -> dict[str, Any]:
        """The task's entry in the results file."""
        task = self._task
        if self.folder is None:
            self._download()
        # mteb's cache knows a task by its name alone, and would take local files for the Hub's.
        [result] = mteb.evaluate(
            encoder, task, cache=None, co2_tracker=False, encode_kwargs={"batch_size": batch_size}
        ).task_results
        task.unload_data()
        score = float(result.get_score())
        require(
            math.isfinite(score),
            f"{self.name} has no {task.metadata.main_score}: its labels, or the model's similarities, are all equal.",
        )
        return {
            "category": task.metadata.type,
            "metric": task.metadata.main_score,
            "score": score,
            **asdict(encoder.counts[self.name]),
            **self.definition,
            "mteb_version": result.mteb_version,
            "scores": result.scores,
        }

    def _download(self) -> None:
        try:
            self._task.load_data()
        except Exception as error:  # From the network, the Hub or the loader: no common base.
            raise UserError(
                f"The data of {self.name} cannot be loaded ({first_line(error)[:300]}): check the network, or give "
                f"--local {self.name}=FOLDER. Finished tasks are kept."
            ) from error


def _find(name: str, languages: list[str], splits: list[str]) -> Any:
    try:
        task = mteb.get_task(
            name, languages=languages or None, eval_splits=splits or None, exclusive_language_filter=bool(languages)
        )
    except KeyError as error:
        raise UserError(f"MTEB task {str(error.args[0]).removeprefix('KeyError: ')}") from error
    except ValueError as error:
        raise UserError(f"{name}: {first_line(error)}") from error
    modalities = task.metadata.modalities
    require(list(modalities) == ["text"], f"{name} needs {' and '.join(modalities)}, but our models embed text only.")
    if isinstance(task, AbsTaskAggregate):
        parts = " ".join(part.metadata.name for part in task.metadata.tasks)
        raise UserError(f"{name} is a mean of other tasks. Name those: {parts}")
    return task
