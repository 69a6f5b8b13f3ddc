# The small Sigma, distilled to four denoising passes and a readout for each block.
model:
  class_path: lit_dlm.PDDStudent
  init_args:
    backbone: configs/small/sigma.yaml  # or the folder of a run on a local file: --model.backbone runs/small-sigma
    steps: 4
    guidance: 4.0
    score_temperature: 0.4
    nodes: 2
    lora:
      rank: 32
    optimizer:
      learning_rate: 2.0e-4
      min_lr_ratio: 0.1
      warmup_ratio: 0.05
data:
  train: hub:openai/gsm8k:main:train
  test: hub:openai/gsm8k:main:test
  val_size: 4
  max_length: 1024
  batch_size: 1
trainer:
  max_steps: 20
  val_check_interval: 10
