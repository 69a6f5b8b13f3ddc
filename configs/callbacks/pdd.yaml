# The diagnostics of a PDD student, as a second --config. Its geometry and schedule are its teacher's.
trainer:
  callbacks:
    - class_path: lit_dlm.callbacks.Frontier
      init_args:
        decode: {commit: [2, 4, 8]}  # its steps are fixed by the distillation
    - class_path: lit_dlm.callbacks.EmbeddingGeometry
    - class_path: lit_dlm.callbacks.NoiseSchedule
    - class_path: lit_dlm.callbacks.WeightDrift
