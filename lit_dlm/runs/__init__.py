"""Run folders, and the work of `fit`, `test`, `predict` and `sweep`, for the command line and for Python."""
