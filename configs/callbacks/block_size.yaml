# For a BlockDLM: train with blocks of 16, and decode with three sizes.
trainer:
  callbacks:
    - class_path: lit_dlm.callbacks.BlockSizeAblation
      init_args:
        value: 16
        decode: [4, 8, 16]
