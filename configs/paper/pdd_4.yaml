# Sigma-3B, distilled to 4 denoising passes a block (arXiv 2610.02665v1). Run sigma_3b.yaml first.
# Add --config configs/trainer/fsdp.yaml.
# `paper` marks what the paper gives, and `ours` what it leaves open. See docs/paper_configs.md.
model:
  class_path: lit_dlm.PDDStudent
  init_args:
    backbone: runs/paper-sigma_3b  # paper: the 3B base model with SUSReg
    steps: 4  # paper: M
    guidance: 4.0  # paper: w
    score_temperature: 0.4  # paper: τ
    fine_steps: 32  # paper: G
    nodes: 8  # paper: P
    trajectory_weight: 5.0  # paper
    readout_weight: 0.1  # paper
    ar_weight: 0.3  # paper
    lora:
      rank: 128  # paper
    head_size: 256  # ours
    head_learning_rate: 1.0e-3  # ours
    optimizer:
      learning_rate: 1.0e-4  # ours
      min_lr_ratio: 0.1  # ours
      warmup_ratio: 0.02  # ours
      weight_decay: 0.0  # ours
    activation_checkpointing: selective  # ours
    torch_compile: true  # ours
    sampler:
      max_new_tokens: 512  # paper: 256 on some tasks
data:
  train:
    - source: hub:HuggingFaceFW/fineweb-edu:sample-350BT:train  # ours: a stand-in for web text
      weight: 0.7  # ours
      text_field: text  # ours
    - source: hub:HuggingFaceTB/finemath:finemath-3plus:train  # ours: a stand-in for mathematics
      weight: 0.2  # ours
      text_field: text  # ours
    - source: hub:codeparrot/codeparrot-clean:train  # ours: a stand-in for code
      weight: 0.1  # ours
      text_field: content  # ours
  token_budget: 1.393e+9  # ours: what the steps come to, so that no more is fetched
  max_length: 544  # ours: the paper's prefix of 512 tokens, and a block. Every block of a window is distilled
  batch_size: 256  # ours
  num_workers: 2  # ours
trainer:
  max_steps: 10000  # paper
  num_nodes: 2  # ours
  devices: 8  # ours
  accumulate_grad_batches: 2  # ours
  precision: bf16-mixed  # ours
  gradient_clip_val: 1.0  # ours
  val_check_interval: 500  # ours
