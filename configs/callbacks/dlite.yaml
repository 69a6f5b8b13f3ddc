# The diagnostics of a drafter, as a second --config.
trainer:
  callbacks:
    - class_path: lit_dlm.callbacks.DraftPositions
