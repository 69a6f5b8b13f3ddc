"""The logs, checkpoints and progress bar of a run. They are private."""
