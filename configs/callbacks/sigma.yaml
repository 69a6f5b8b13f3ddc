# The diagnostics of a Sigma, as a second --config.
trainer:
  callbacks:
    - class_path: lit_dlm.callbacks.Frontier
      init_args:
        decode: {score_temperature: [1.0], steps: [2, 4, 8, 16, 32]}  # at a lower one, few steps would overshoot
    - class_path: lit_dlm.callbacks.EmbeddingGeometry
    - class_path: lit_dlm.callbacks.NoiseSchedule
    - class_path: lit_dlm.callbacks.WeightDrift
