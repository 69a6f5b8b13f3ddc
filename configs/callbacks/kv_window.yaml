# For a drafter: train with 32 positions of history, and decode with as many or fewer.
trainer:
  callbacks:
    - class_path: lit_dlm.callbacks.KVWindowAblation
      init_args:
        value: 32
        decode: [0, 8, 32]
