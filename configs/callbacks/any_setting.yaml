# For a BlockDLM: change the rule of masking in mid-run, and decode a grid of two settings.
trainer:
  callbacks:
    - class_path: lit_dlm.callbacks.Ablation
      init_args:
        setting: masking
        schedule: {0: UniformMasking, 750: TiltedMasking}
        decode: {block_size: [4, 8], threshold: [0.5, 0.9]}
