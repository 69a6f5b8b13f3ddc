model:
  class_path: two_ahead.TwoAhead
  init_args:
    backbone: configs/tiny/autoregressive.yaml
    optimizer:
      learning_rate: 2.0e-3
    sampler:
      max_new_tokens: 64
data:
  train: builtin:word_problems:train
  val: builtin:word_problems:val
  test: builtin:word_problems:test
  batch_size: 16
trainer:
  accelerator: cpu
  max_steps: 200
