# SmolLM2-135M-Instruct, converted to block diffusion on GSM8K. A local copy: --data.train gsm8k_train.jsonl
model:
  class_path: lit_dlm.BlockDLM
  init_args:
    backbone: HuggingFaceTB/SmolLM2-135M-Instruct
    block_size: 16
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
