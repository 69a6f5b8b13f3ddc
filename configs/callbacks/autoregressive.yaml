# The diagnostics of an autoregressive model, as a second --config.
trainer:
  callbacks:
    - class_path: lit_dlm.callbacks.WeightDrift
