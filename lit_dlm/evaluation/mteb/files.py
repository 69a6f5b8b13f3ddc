"""An MTEB task's data from a local folder, in the columns that mteb has for its kind of task."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict
from mteb.abstasks import AbsTaskClassification, AbsTaskPairClassification, AbsTaskRetrieval, AbsTaskSTS
from mteb.abstasks.clustering_legacy import AbsTaskClusteringLegacy

from lit_dlm.data.chat.codec import valid_unicode
from lit_dlm.data.chat.values import preview
from lit_dlm.data.readers.options import ReadOptions
from lit_dlm.data.readers.sources import LocalSource
from lit_dlm.data.rows import SourceRow
from lit_dlm.errors import UserError, require

log = logging.getLogger(__name__)

Columns = Mapping[str, Callable[[Any], Any]]


@dataclass(frozen=True)
class Folder:
    path: Path
    options: ReadOptions

    def __str__(self) -> str:
        return str(self.path)


def read_split(task: Any, folder: Folder, split: str) -> Any:
    """What mteb would hold in `task.dataset[subset]`."""
    require(folder.path.is_dir(), f"{folder}: no such folder, for the files of {task.metadata.name}.")
    if isinstance(task, AbsTaskRetrieval):
        return {split: _retrieval(folder, reranks=task.metadata.type.endswith("Reranking"))}
    if isinstance(task, AbsTaskClassification):
        return _classification(task, folder, split)
    if isinstance(task, AbsTaskSTS):
        rows = _read(folder, split, {**dict.fromkeys(task.column_names, _text), "score": _number})
    elif isinstance(task, AbsTaskPairClassification):
        texts = dict.fromkeys((task.input1_column_name, task.input2_column_name), _text)
        rows = _read(folder, split, {**texts, task.label_column_name: _zero_or_one})
    elif isinstance(task, AbsTaskClusteringLegacy):
        rows = _read(folder, split, dict.fromkeys((task.input_column_name, task.label_column_name), _texts))
        for record, where in rows:
            require(len(set(map(len, record.values()))) == 1, f"{where}: there must be one label for each text.")
    else:
        raise UserError(f"{task.metadata.name} is of a kind that cannot read local files: leave it to the Hub.")
    require(len(rows) > 1 or isinstance(task, AbsTaskClusteringLegacy), f"{folder}: one pair cannot be ranked.")
    return DatasetDict({split: _dataset(rows)})


def _classification(task: Any, folder: Folder, split: str) -> DatasetDict:
    label = task.label_column_name
    columns = {task.input_column_name: _text, label: _text}
    splits = {name: _read(folder, name, columns) for name in (task.train_split, split)}
    require(len({row.record[label] for row in splits[task.train_split]}) > 1, f"{folder}: training needs two labels.")
    records = [row.record for rows in splits.values() for row in rows]
    numbers = {name: number for number, name in enumerate(sorted({record[label] for record in records}))}
    for record in records:
        record[label] = numbers[record[label]]
    return DatasetDict({name: _dataset(rows) for name, rows in splits.items()})


def _retrieval(folder: Folder, *, reranks: bool) -> dict[str, Any]:
    corpus = _read(folder, "corpus", {"id": _text, "title": _text, "text": _text})
    queries = _read(folder, "queries", {"id": _text, "text": _text})
    document_ids, query_ids = _unique(corpus, "id"), _unique(queries, "id")
    relevant: dict[str, dict[str, int]] = defaultdict(dict)
    for record, where in _read(folder, "qrels", {"query-id": _text, "corpus-id": _text, "score": _whole_number}):
        query, document = record["query-id"], record["corpus-id"]
        _check_known(query, query_ids, where, "queries")
        earlier = relevant[query].setdefault(document, record["score"])
        require(earlier == record["score"], f"{where}: an earlier row gives this pair another score.")
    # Published sets have both of these, so they are no errors.
    if absent := sum(document not in document_ids for judged in relevant.values() for document in judged):
        log.warning(f"{folder}: {absent:,} rows of qrels name a document outside the corpus, which no model can find.")
    if unjudged := len(query_ids - relevant.keys()):
        log.warning(f"{folder}: {unjudged:,} of {len(queries):,} queries have no row in qrels, and are not scored.")
    return {
        "corpus": _dataset(corpus),
        "queries": _dataset(queries),
        "relevant_docs": dict(relevant),
        "top_ranked": _candidates(folder, set(relevant), query_ids, document_ids) if reranks else None,
    }


def _candidates(folder: Folder, judged: set[str], query_ids: set[str], document_ids: set[str]) -> dict[str, list[str]]:
    rows = _read(folder, "top_ranked", {"query-id": _text, "corpus-ids": _texts})
    missing = judged - _unique(rows, "query-id")
    require(not missing, f"{folder}: top_ranked has no row for the query {min(missing, default='')!r}.")
    for record, where in rows:
        _check_known(record["query-id"], query_ids, where, "queries")
        for document in record["corpus-ids"]:
            _check_known(document, document_ids, where, "corpus")
    return {record["query-id"]: record["corpus-ids"] for record, _ in rows}


def _check_known(name: str, known: Container[str], where: str, file: str) -> None:
    require(name in known, f"{where}: there is no id {name!r} in {file}.")


def _unique(rows: list[SourceRow], column: str) -> set[str]:
    seen: set[str] = set()
    for record, where in rows:
        require(record[column] not in seen, f"{where}: the {column} {record[column]!r} is there twice.")
        seen.add(record[column])
    return seen


def _read(folder: Folder, name: str, columns: Columns) -> list[SourceRow]:
    """The file or folder of this name, whatever its extension."""
    found = [path for path in folder.path.iterdir() if path.name.partition(".")[0] == name]
    require(len(found) == 1, f"{folder} must hold one file such as {name}.jsonl, but has {len(found)}.")
    rows = [_convert(row, columns) for row in LocalSource(str(found[0]), folder.options).rows(as_prompts=False)]
    require(rows, f"{found[0]} has no rows.")
    return rows


def _convert(row: SourceRow, columns: Columns) -> SourceRow:
    given = {**row.record, "title": row.record.get("title") or ""}
    if "_id" in given:  # BEIR's name for it
        given.setdefault("id", given["_id"])
    record = {}
    for column, convert in columns.items():
        require(column in given, f"{row.where}: there is no field {column!r}; the task reads {', '.join(columns)}.")
        try:
            record[column] = convert(given[column])
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from None
        except ValueError as error:
            raise UserError(f"{row.where}: {column} must be {error}, not {preview(given[column])}.") from None
    return SourceRow(record, row.where)


def _dataset(rows: list[SourceRow]) -> Dataset:
    return Dataset.from_list([row.record for row in rows])


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError("text")
    return valid_unicode(str(value))


def _texts(value: Any) -> list[str]:
    if not (isinstance(value, list) and value and all(isinstance(item, str | int | float) for item in value)):
        raise ValueError("a list of texts")
    return [_text(item) for item in value]


def _number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("a number")
    return number


def _whole_number(value: Any) -> int:
    if not (number := _number(value)).is_integer():
        raise ValueError("a whole number")
    return int(number)


def _zero_or_one(value: Any) -> int:
    if (number := _number(value)) not in (0, 1):
        raise ValueError("0 or 1")
    return int(number)
