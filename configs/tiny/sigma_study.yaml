# The base of the Sigma sweeps: the paper's sizes with extra cross-entropy, a third of sigma.yaml's examples, and blocks without a prefix for guidance.
model:
  class_path: lit_dlm.SigmaContinuous
  init_args:
    backbone: configs/tiny/autoregressive.yaml
    block_size: 8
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
      guidance: 2.0
      score_temperature: 0.4
      max_new_tokens: 64
data:
  train: builtin:word_problems:train
  val: builtin:word_problems:val
  test: builtin:word_problems:test
  batch_size: 12
trainer:
  accelerator: cpu
  max_steps: 1200
