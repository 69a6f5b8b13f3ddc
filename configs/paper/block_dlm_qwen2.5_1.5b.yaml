# Efficient-DLM 1.5B (arXiv 2512.14067). Add --config configs/trainer/fsdp.yaml.
# `paper` marks what the paper gives, and `ours` what it leaves open. See docs/paper_configs.md.
model:
  class_path: lit_dlm.BlockDLM
  init_args:
    backbone: Qwen/Qwen2.5-1.5B  # paper
    block_size: 16  # paper
    attention:
      class_path: CleanPrefix  # paper
    token_shift: false  # paper
    masking:
      half_life: 0.1  # paper: λ
    optimizer:
      learning_rate: 1.0e-5  # paper
      min_lr_ratio: 0.3  # paper: a cosine down to 3e-6
      warmup_ratio: 0.01  # ours
      weight_decay: 0.1  # ours
      betas: [0.9, 0.95]  # ours
    activation_checkpointing: selective  # ours
    torch_compile: true  # ours
    sampler:
      block_size: 16  # paper
      threshold: 0.9  # ours: the paper sweeps it
      max_new_tokens: 512  # paper: 256 on GSM8K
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
  token_budget: 3.0e+11  # paper
  max_length: 4096  # ours
  batch_size: 512  # ours
  num_workers: 2  # ours
trainer:
  num_nodes: 16  # paper: 128 H100s
  devices: 8  # ours
  accumulate_grad_batches: 1  # ours
  precision: bf16-mixed  # ours
  gradient_clip_val: 1.0  # ours
  val_check_interval: 2000  # ours
