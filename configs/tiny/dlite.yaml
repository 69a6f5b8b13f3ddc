# A history-free drafter for the tiny autoregressive model.
model:
  class_path: lit_dlm.DLiteDrafter
  init_args:
    target: configs/tiny/autoregressive.yaml
    feature_count: 3
    layers: 2
    head:
      rank: 96
    vocabulary_size: 80
    anchors: 12
    recipe:
      class_path: SingleStage  # the paper's three stages: --model.recipe Distillation
    optimizer:
      learning_rate: 4.0e-3
      weight_decay: 0.1
    sampler:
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
