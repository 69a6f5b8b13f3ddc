# The tiny Sigma, distilled to two denoising passes and a readout for each block.
model:
  class_path: lit_dlm.PDDStudent
  init_args:
    backbone: configs/tiny/sigma.yaml
    steps: 2
    guidance: 1.0
    score_temperature: 0.4
    fine_steps: 16
    nodes: 2
    head_size: 64
    head_learning_rate: 3.0e-3
    lora:
      rank: 32
    optimizer:
      learning_rate: 2.0e-3
      min_lr_ratio: 0.05
      warmup_ratio: 0.05
    sampler:
      max_new_tokens: 64
data:
  train: builtin:word_problems:train
  val: builtin:word_problems:val
  test: builtin:word_problems:test
  batch_size: 16
trainer:
  accelerator: cpu
  max_steps: 250
