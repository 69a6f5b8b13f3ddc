# block_dlm.yaml as short runs do better: with the token shift, uniform masks and smaller blocks.
model:
  class_path: lit_dlm.BlockDLM
  init_args:
    backbone: HuggingFaceTB/SmolLM2-135M-Instruct
    block_size: 8
    token_shift: true
    masking:
      class_path: UniformMasking
    optimizer:
      learning_rate: 3.0e-4  # the paper's 1e-5 is for a million times as many tokens
      min_lr_ratio: 0.1
      warmup_ratio: 0.05
data:
  train: hub:openai/gsm8k:main:train
  test: hub:openai/gsm8k:main:test
  val_size: 64
  max_length: 1024
  batch_size: 4
trainer:
  max_steps: 150
  val_check_interval: 75
