# Sigma on the hard setting of the task, in longer blocks, where few steps hurt. The teacher of pdd_hard.yaml.
model:
  class_path: lit_dlm.SigmaContinuous
  init_args:
    backbone: configs/tiny/autoregressive_hard.yaml
    block_size: 16
    cross_entropy_weight: 3.0  # not in the paper: see sigma_paper_loss.yaml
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
  train: builtin:word_problems_hard:train
  val: builtin:word_problems_hard:val
  test: builtin:word_problems_hard:test
  batch_size: 32
trainer:
  accelerator: cpu
  max_steps: 3000
  val_check_interval: 1000
