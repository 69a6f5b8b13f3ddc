# The tiny autoregressive model, which learns block diffusion and stays autoregressive.
model:
  class_path: lit_dlm.BlockDLM
  init_args:
    backbone: configs/tiny/autoregressive.yaml
    block_size: 16
    attention:
      class_path: CausalPrefix
      init_args:
        diffusion_weight: 1.0
        fully_masked: 0.3
    masking: UniformMasking  # in blocks of 16, a tilt taught it to overlook an EOS that was filled in early
    optimizer:
      learning_rate: 3.0e-3
      min_lr_ratio: 0.02
      warmup_ratio: 0.03
    sampler:
      max_new_tokens: 64
data:
  train: builtin:word_problems:train
  val: builtin:word_problems:val
  test: builtin:word_problems:test
  batch_size: 16
trainer:
  accelerator: cpu
  max_steps: 2000
  val_check_interval: 2000
