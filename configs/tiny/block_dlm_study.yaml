# The base of the BlockDLM sweeps: a seventh of the training of block_dlm.yaml, so that no setting gets everything right.
model:
  class_path: lit_dlm.BlockDLM
  init_args:
    backbone: configs/tiny/autoregressive.yaml  # its run, which is trained first if need be
    block_size: 8
    masking:
      half_life: 0.1
    optimizer:
      learning_rate: 2.0e-3
      min_lr_ratio: 0.05
      warmup_ratio: 0.05
    sampler:
      threshold: 0.9
      max_new_tokens: 64
data:
  train: builtin:word_problems:train
  val: builtin:word_problems:val
  test: builtin:word_problems:test
  batch_size: 16
trainer:
  accelerator: cpu
  max_steps: 250
