# The run of calculations_ar.yaml, which learns block diffusion on the same task, and stays autoregressive.
model:
  class_path: lit_dlm.BlockDLM
  init_args:
    backbone: runs/small-calculations_ar
    block_size: 8
    token_shift: true
    attention:
      class_path: CausalPrefix
      init_args:
        diffusion_weight: 0.5
        fully_masked: 0.3
    masking: UniformMasking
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
