# For a BlockDLM: tilt the masks more and more, and decode at three thresholds.
trainer:
  callbacks:
    - class_path: lit_dlm.callbacks.HalfLifeAblation
      init_args:
        schedule: {0: 1.0, 1000: 0.1}
        interpolate: true
        decode: [0.3, 0.5, 0.9]
