"""`fit`, `validate`, `test` and `predict`."""

from lit_dlm.runs.setting_up import main

__all__ = ["main"]
