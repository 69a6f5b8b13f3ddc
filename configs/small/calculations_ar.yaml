# SmolLM2-135M-Instruct learns to list the calculations of a GSM8K solution. From a local copy of GSM8K:
#   --data.train calculations:train:gsm8k_train.jsonl, and likewise for val and test
model:
  class_path: lit_dlm.Autoregressive
  init_args:
    backbone: HuggingFaceTB/SmolLM2-135M-Instruct
    optimizer:
      learning_rate: 3.0e-4
      min_lr_ratio: 0.1
      warmup_ratio: 0.05
    sampler:
      max_new_tokens: 96
data:
  train: calculations:train
  val: calculations:val
  test: calculations:test
  batch_size: 8
trainer:
  max_steps: 100
  val_check_interval: 100
