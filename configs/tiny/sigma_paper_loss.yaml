# The tiny Sigma with the paper's own loss and settings. It has no extra cross-entropy, and needs four times the data.
model:
  class_path: lit_dlm.SigmaContinuous
  init_args:
    backbone: configs/tiny/autoregressive.yaml
    block_size: 8
    prefix_dropout: 0.0  # guidance gains nothing here, and blocks without a prefix would make half of the loss
    susreg:
      weight: 0.05
      directions: 64
    geometry_learning_rate: 2.0e-2
    input_learning_rate: 1.0e-3
    head_learning_rate: 1.0e-2
    optimizer:
      learning_rate: 3.0e-3
      min_lr_ratio: 0.05
      warmup_ratio: 0.05
    sampler:
      steps: 16
      guidance: 1.0
      score_temperature: 0.4
      max_new_tokens: 64
data:
  train: builtin:word_problems:train
  val: builtin:word_problems:val
  test: builtin:word_problems:test
  batch_size: 32
trainer:
  accelerator: cpu
  max_steps: 6000
  val_check_interval: 1000
