"""Times within a step, without making the host wait for the device."""

import time
from itertools import pairwise
from typing import Any

import torch


class Stopwatch:
    """Times the parts of a step without making the host wait for the device. Making one sets the first mark."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._marks: list[Any] = []
        self.mark()

    def mark(self) -> None:
        """End a part, at the time when the device has done the work queued so far."""
        if self._stream is None:
            self._marks.append(time.perf_counter())
        else:
            self._marks.append(self._stream.record_event(torch.cuda.Event(enable_timing=True)))

    def laps(self) -> list[float]:
        """Seconds from each mark to the next. The device must have passed the last."""
        if self._stream is None:
            return [end - start for start, end in pairwise(self._marks)]
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._marks)]
