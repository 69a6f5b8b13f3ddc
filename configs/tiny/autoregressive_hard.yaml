# The tiny model on the hard setting of the task: each step has four wordings, and every word is graded.
model:
  class_path: lit_dlm.Autoregressive
  init_args:
    backbone: builtin:qwen3
    optimizer:
      learning_rate: 3.0e-3
      min_lr_ratio: 0.05
      warmup_ratio: 0.05
    sampler:
      max_new_tokens: 64
data:
  train: builtin:word_problems_hard:train
  val: builtin:word_problems_hard:val
  test: builtin:word_problems_hard:test
  batch_size: 32
trainer:
  accelerator: cpu
  max_steps: 1200
  val_check_interval: 300
