# Qwen3-0.6B, converted to block diffusion on one 24 GB card. autoregressive.yaml is its control.
model:
  class_path: lit_dlm.BlockDLM
  init_args:
    backbone: Qwen/Qwen3-0.6B
    block_size: 16
    optimizer:
      learning_rate: 5.0e-5  # the papers' runs are a thousand times as long, at 1e-5
      min_lr_ratio: 0.1
      warmup_ratio: 0.03
    activation_checkpointing: selective
    torch_compile: true
data:
  train: hub:HuggingFaceFW/fineweb-edu:sample-10BT:train
  token_budget: 2.0e+8
  max_length: 2048
  batch_size: 32
  val_size: 64
trainer:
  devices: 1
  accumulate_grad_batches: 16
  val_check_interval: 500
