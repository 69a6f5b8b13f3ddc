"""Lightning's Trainers, made from the `trainer` section of a config."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from lit_dlm.callbacks.runtime.progress import Progress
from lit_dlm.errors import UserError
from lit_dlm.methods.loading import is_fast_in_bf16
from lit_dlm.training.lightning_internals import without_signal_handlers


class Trainers:
    """`settings` are the Trainer's arguments. `plain` is made of them alone, to check them and to connect the ranks."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.callbacks: list[Callback] = as_list(settings.get("callbacks"))
        self.plain = self._new(callbacks=[*self.callbacks])
        self.default_precision = "bf16-mixed" if is_fast_in_bf16(self.plain.strategy.root_device.type) else "32-true"
        self.precision = self.default_precision if settings.get("precision") is None else self.plain.precision

    def make(self, callbacks: Sequence[Callback] = (), **overrides: Any) -> Trainer:
        """With these callbacks after the configured ones, and our progress bar."""
        callbacks = [*self.callbacks, *callbacks]
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if not has_bar and self.settings.get("enable_progress_bar") is not False:
            callbacks.append(Progress())
        return self._new(callbacks=callbacks, **{"precision": self.precision, **overrides})

    def _new(self, **overrides: Any) -> Trainer:
        strategy = copy.deepcopy(self.settings.get("strategy", "auto"))  # each serves one Trainer only
        try:
            return without_signal_handlers(Trainer(**{**self.settings, "strategy": strategy, **overrides}))
        except (TypeError, ValueError, ModuleNotFoundError) as error:
            raise UserError(f"The trainer's settings are refused: {error}") from error
        except RuntimeError as error:
            if "SLURM" not in str(error):
                raise
            raise UserError(str(error)) from error


def as_list(given: Any) -> list[Any]:
    """The Trainer takes none, one or a list of its callbacks, loggers and plugins."""
    return list(given) if isinstance(given, list | tuple) else [given] if given else []
