"""Evaluation mode for a module that several threads use at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


class Evaluating:
    """The first thread to enter turns training mode off, and the last to leave turns it on again."""

    def __init__(self) -> None:
        self._lock, self._inside, self._was_training = threading.Lock(), 0, False

    @contextmanager
    def __call__(self, module: nn.Module) -> Iterator[None]:
        with self._lock:
            self._inside += 1
            if module.training:
                self._was_training = True
                module.eval()
        try:
            yield
        finally:
            with self._lock:
                self._inside -= 1
                if self._was_training and not self._inside:
                    self._was_training = False
                    module.train()

    def __reduce__(self) -> Any:
        return Evaluating, ()
