# The Sigma of sigma.yaml, distilled to four denoising passes a block on one 24 GB card.
model:
  class_path: lit_dlm.PDDStudent
  init_args:
    backbone: configs/one_gpu/sigma.yaml  # its run, which is trained first if need be
    steps: 4
    guidance: 4.0
    score_temperature: 0.4
    nodes: 4
    lora:
      rank: 64
    optimizer:
      learning_rate: 1.0e-4
      min_lr_ratio: 0.1
      warmup_ratio: 0.03
    activation_checkpointing: selective
    torch_compile: true
data:
  train: hub:HuggingFaceFW/fineweb-edu:sample-10BT:train
  token_budget: 2.0e+7
  max_length: 544
  batch_size: 16
  val_size: 64
trainer:
  devices: 1
  accumulate_grad_batches: 4
  val_check_interval: 500
