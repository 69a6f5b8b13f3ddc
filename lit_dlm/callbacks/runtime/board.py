"""TensorBoard's log, written so that a full disk costs some entries and not the run."""

import io
import logging
import time
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]
from torch.utils.tensorboard import FileWriter, SummaryWriter

log = logging.getLogger(__name__)


class Board(TensorBoardLogger):
    """Hides what an earlier job logged from `first_step` on, which is about to be logged again."""

    def __init__(self, folder: Path, first_step: int) -> None:
        super().__init__(folder.parent, name="", version=folder.name, default_hp_metric=False)
        self._first_step = first_step
        self._summaries: SummaryWriter | None = None

    @property
    @rank_zero_experiment
    def experiment(self) -> SummaryWriter:
        if self._summaries is None:
            self._summaries = _Summaries(_EventFile(Path(self.log_dir), self._first_step))
        return self._summaries

    def save(self) -> None:
        """The run's `config.yaml` takes the place of `hparams.yaml`."""


class _EventFile:
    """TensorBoard's own writer is a thread, which dies of a failed write and takes rank 0 with it in mid-step."""

    def __init__(self, folder: Path, first_step: int) -> None:
        # TensorBoard reads the files in the order of their names.
        self.path = folder / "events.out.tfevents.{:010d}.{:09d}".format(*divmod(time.time_ns(), 10**9))
        self._has_warned, self._size = False, 0
        self._opening = [
            Event(wall_time=time.time(), file_version="brain.Event:2"),
            Event(wall_time=time.time(), step=first_step, session_log=SessionLog(status=SessionLog.START)),
        ]

    def add_event(self, event: Event) -> None:
        records = io.BytesIO()
        for entry in (*self._opening, event):
            RecordWriter(records).write(entry.SerializeToString())
        try:
            if not self._size:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("r+b" if self._size else "wb") as file:
                file.seek(self._size)  # over a record that was cut short, at which a reader would stop
                file.write(records.getvalue())
        except OSError as error:
            if not self._has_warned:
                log.warning(f"Cannot write {self.path.parent}: {error.strerror}. Training goes on, with gaps there.")
            self._has_warned = True
        else:
            self._opening, self._size = [], self._size + records.tell()

    def flush(self) -> None:
        """Nothing is held back."""

    close = flush


class _Events(FileWriter):
    def __init__(self, file: _EventFile) -> None:
        self.event_writer: Any = file


class _Summaries(SummaryWriter):
    def __init__(self, file: _EventFile) -> None:
        self._events = _Events(file)
        super().__init__(str(file.path.parent))

    def _get_file_writer(self) -> FileWriter:
        return self._events
