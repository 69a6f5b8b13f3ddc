# The control for calculations_block_dlm.yaml: the same start goes on predicting the next token, for as many steps.
model:
  class_path: lit_dlm.Autoregressive
  init_args:
    backbone: runs/small-calculations_ar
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
  max_steps: 120
  val_check_interval: 120
