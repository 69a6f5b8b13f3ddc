# The diagnostics of a Sigma, as a second --config.
trainer:
  callbacks:
    - class_path: lit_dlm.callbacks.Frontier
    - class_path: lit_dlm.callbacks.EmbeddingGeometry
    - class_path: lit_dlm.callbacks.NoiseSchedule
    - class_path: lit_dlm.callbacks.WeightDrift
