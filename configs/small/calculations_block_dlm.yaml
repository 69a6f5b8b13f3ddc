# The run of calculations_ar.yaml, converted to block diffusion on the same task.
model:
  class_path: lit_dlm.BlockDLM
  init_args:
    backbone: runs/small-calculations_ar
    block_size: 8
    token_shift: true
    optimizer:
      learning_rate: 3.0e-4
      min_lr_ratio: 0.1
      warmup_ratio: 0.05
    sampler:
      max_new_tokens: 96
data:
  train: calculations:train
  val: calculations:val
  test: calculations:test
  batch_size: 8
trainer:
  max_steps: 300
  val_check_interval: 100
