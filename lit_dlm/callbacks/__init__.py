"""What the command line adds to the Trainer: logs, checkpoints, progress and the predictions file."""
