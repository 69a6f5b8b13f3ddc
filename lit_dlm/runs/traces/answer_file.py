"""The file that `answer` writes, a line for each conversation, and the journal that holds each turn until then."""

import json
import logging
import threading
from bisect import bisect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lit_dlm.data.chat.turns import is_replay
from lit_dlm.errors import UserError, require
from lit_dlm.storage.atomic import replacing, writing

log = logging.getLogger(__name__)

Json = dict[str, Any]


class AnswerFile:
    """`fingerprint` stands for who answers, and how. `rows` are the conversations, each with its number of turns:
    all of them if `is_whole`, and otherwise the leading ones.

    The journal has a conversation's line without its answers, and then those, in the order in which they came.
    """

    def __init__(self, path: Path, fingerprint: str, rows: Sequence[tuple[Json, int]], *, is_whole: bool) -> None:
        self.path, self.journal = path, path.with_name(f"{path.name}.journal")
        self._fingerprint, self._rows, self._lock = fingerprint, rows, threading.Lock()
        self.lines: dict[int, Json] = {}
        self._journal_bytes = 0  # of its whole lines
        for file in filter(Path.exists, (self.path, self.journal)):
            for where, entry in self._entries(file):
                self._restore(where, entry, file)
        self._mended = set[int]()
        if is_whole:
            self._follow_removals()
        for index, line in self.lines.items():
            if index < len(rows) and json.dumps(line["input"]) != json.dumps(rows[index][0]):
                refusal = f"Conversation {index + 1} is not the one that was answered for {path}. {self._remedy()}"
                require(_has_failed(line), refusal)
                self._mended.add(index)

    def answer(self, index: int, number: int) -> Json | None:
        turns = self.lines[index]["turns"] if index in self.lines and index not in self._mended else []
        return turns[number] if number < len(turns) and "error" not in turns[number] else None

    def add(self, index: int, number: int, answer: Json) -> None:
        with self._lock:
            entries = [self._new_line(index)] if index not in self.lines or index in self._mended else []
            entries.append({"index": index, "turn": number, "answer": answer, "fingerprint": self._fingerprint})
            with writing(self.journal), self.journal.open("ab") as file:
                file.truncate(self._journal_bytes)  # A kill or a full disk may have cut the last line short.
                written = file.write(b"".join(map(_encoded, entries)))
            self._journal_bytes += written
            self._mended.discard(index)
            for entry in entries:
                self._apply(entry)

    def finish(self) -> None:
        for index in range(len(self._rows)):
            if index not in self.lines or index in self._mended:  # Not even its first turn fits the context.
                self.lines[index] = self._new_line(index)
        self._write()

    def _follow_removals(self) -> None:
        """If the user has taken out conversations that failed, so are their lines, and the later ones move up."""
        inputs = [json.dumps(record) for record, _ in self._rows]
        known, stored = set(inputs), {index: json.dumps(line["input"]) for index, line in self.lines.items()}
        gone = sorted(index for index, line in self.lines.items() if _has_failed(line) and stored[index] not in known)
        places = {index: index - bisect(gone, index) for index in stored.keys() - gone}
        if gone and all(inputs[new : new + 1] == [stored[old]] for old, new in places.items()):
            log.info(f"{len(gone):,} failed conversation(s) are no longer among the traces, and leave {self.path}.")
            self.lines = {new: self.lines[old] | {"index": new} for old, new in places.items()}
            self._write()

    def _write(self) -> None:
        with replacing(self.path) as partial, partial.open("wb") as file:
            file.writelines(_encoded(self.lines[index]) for index in sorted(self.lines))
        self.journal.unlink(missing_ok=True)
        self._journal_bytes = 0

    def _new_line(self, index: int) -> Json:
        record, turns = self._rows[index]
        return {"index": index, "input": record, "turns": [], "turns_left_out": turns, "fingerprint": self._fingerprint}

    def _apply(self, entry: Json) -> None:
        if "turn" not in entry:
            self.lines[entry["index"]] = entry
            return
        line, number = self.lines[entry["index"]], entry["turn"]
        line["turns_left_out"] -= number == len(line["turns"])
        line["turns"][number : number + 1] = [entry["answer"]]

    def _entries(self, path: Path) -> Iterator[tuple[str, Any]]:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                opening = b'{"index": '
                if path == self.journal and not line.endswith(b"\n") and opening.startswith(line[: len(opening)]):
                    return
                self._journal_bytes += len(line) * (path == self.journal)
                try:
                    entry = json.loads(line)
                except (ValueError, RecursionError):
                    entry = None
                yield f"{path}, line {number},", entry

    def _restore(self, where: str, entry: Any, file: Path) -> None:
        match entry:
            case {"index": int(index), "turn": int(number), "answer": dict()} if file == self.journal:
                is_sound = index in self.lines and 0 <= number <= len(self.lines[index]["turns"])
            case {"index": int(), "turns_left_out": int()} if is_replay(entry) and "turn" not in entry:
                is_sound = all(isinstance(turn, dict) for turn in entry["turns"])
            case _:
                is_sound = False
        if not is_sound:
            raise UserError(f"{where} is not from `answer`. {self._remedy()}")
        is_ours = entry.get("fingerprint") == self._fingerprint
        require(is_ours, f"{where} is from another command, model or settings. {self._remedy()}")
        self._apply(entry)

    def _remedy(self) -> str:
        files = " and ".join(str(file) for file in (self.path, self.journal) if file.exists())
        return f"Name another --output, or delete {files}."


def _has_failed(line: Json) -> bool:
    return any("error" in turn for turn in line["turns"])


def _encoded(entry: Json) -> bytes:
    # A lone surrogate has no UTF-8 form. This handler writes it as its JSON escape.
    return json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
