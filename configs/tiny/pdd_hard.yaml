# Sigma on the hard setting, distilled to four denoising passes. benchmarks/few_steps.py compares the two.
model:
  class_path: lit_dlm.PDDStudent
  init_args:
    backbone: configs/tiny/sigma_hard.yaml
    steps: 4
    guidance: 2.0
    score_temperature: 0.5
    fine_steps: 32
    nodes: 2
    head_size: 128
    head_learning_rate: 3.0e-3
    lora:
      rank: 64
    optimizer:
      learning_rate: 2.0e-3
      min_lr_ratio: 0.05
      warmup_ratio: 0.05
    sampler:
      max_new_tokens: 64
data:
  train: builtin:word_problems_hard:train
  val: builtin:word_problems_hard:val
  test: builtin:word_problems_hard:test
  batch_size: 16
trainer:
  accelerator: cpu
  max_steps: 1500
