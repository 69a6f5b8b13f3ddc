# The diagnostics of a BlockDLM, as a second --config.
trainer:
  callbacks:
    - class_path: lit_dlm.callbacks.Frontier
    - class_path: lit_dlm.callbacks.BlockPositions
    - class_path: lit_dlm.callbacks.WeightDrift
