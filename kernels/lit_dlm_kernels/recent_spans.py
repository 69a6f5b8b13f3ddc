"""An operator receives bare ranges. This finds the `Spans` that an earlier layer made of them, with its plans."""

from collections import deque

import torch
from torch import Tensor

from lit_dlm_kernels.spans import Spans

# A pass has one set of ranges for each size of window, and a step may hold a teacher's pass and a student's.
_recent: deque[Spans] = deque(maxlen=4)


def recall_spans(ranges: Tensor, key_length: int) -> Spans:
    """Spans of ranges that are already clipped.

    Inductor overwrites its buffers without a trace, so only equal values prove equal ranges.
    Off the CPU that comparison would wait for the device, and only spans from outside the graph are found.
    """
    if (owner := Spans.owner_of(ranges, key_length)) is not None:
        return owner
    if not ranges.is_cpu:
        return Spans.from_clipped(ranges, key_length)
    for spans in tuple(_recent):  # A snapshot, since another thread may add to it.
        if spans.key_length == key_length and torch.equal(spans.ranges, ranges):
            return spans
    spans = Spans(ranges, key_length)  # This copies the ranges.
    _recent.appendleft(spans)
    return spans
