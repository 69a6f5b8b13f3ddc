# The tiny autoregressive model, converted to block diffusion.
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
      threshold: 0.7  # on validation problems, faster than 0.9 and within 3 points of it in each of two runs
      max_new_tokens: 64
data:
  train: builtin:word_problems:train
  val: builtin:word_problems:val
  test: builtin:word_problems:test
  batch_size: 16
trainer:
  accelerator: cpu
  max_steps: 1800
  val_check_interval: 600
