# For a Sigma: train without SUSReg, and decode with few steps.
trainer:
  callbacks:
    - class_path: lit_dlm.callbacks.SUSRegAblation
      init_args:
        value: 0.0
        decode: [4, 8, 16]
