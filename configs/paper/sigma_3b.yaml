# Sigma-3B with SUSReg (arXiv 2610.02665v1). Add --config configs/trainer/fsdp.yaml.
# `paper` marks what the paper gives, and `ours` what it leaves open. See docs/paper_configs.md.
model:
  class_path: lit_dlm.SigmaContinuous
  init_args:
    backbone: mistralai/Ministral-3-3B-Base-2512  # ours: a stand-in for the paper's AR model of 1T tokens
    block_size: 32  # paper
    latent_size: 16  # paper
    initial_endpoints: [-3.0, 6.0]  # ours
    diffusion_weight: 1.0  # paper
    late_diffusion_weight: 0.3  # paper
    late_from: 0.6667  # paper: after 200B of 300B tokens
    self_conditioning: 0.25  # paper
    prefix_dropout: 0.0  # ours: in plain text, each document's first block trains guidance's second branch
    cross_entropy_weight: 0.0  # paper
    susreg:
      weight: 0.005  # paper: as in PDD's teacher. The models of its main tables have 0
      directions: 512  # paper
      frequency_scale: 1.0  # paper
    geometry_learning_rate: 1.0e-2  # ours
    input_learning_rate: 1.0e-4  # ours
    head_learning_rate: 1.0e-3  # ours
    optimizer:
      learning_rate: 1.0e-5  # ours
      min_lr_ratio: 0.3  # ours
      warmup_ratio: 0.01  # ours
      weight_decay: 0.1  # ours
    activation_checkpointing: selective  # ours
    torch_compile: true  # ours
    sampler:
      steps: 32  # paper: DDIM-32. Its best scores take 256 steps of DDPM
      guidance: 3.0  # ours: the paper tunes it for each model and number of steps
      score_temperature: 0.3  # ours: likewise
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
  token_budget: 3.146e+11  # ours: what the steps come to, so that no more is fetched
  max_length: 4096  # ours
  batch_size: 512  # ours: for the paper's 2M tokens in a step
  num_workers: 2  # ours
trainer:
  max_steps: 150000  # paper: 300B tokens
  num_nodes: 16  # ours
  devices: 8  # ours
  accumulate_grad_batches: 2  # ours
  precision: bf16-mixed  # ours
  gradient_clip_val: 1.0  # ours
  val_check_interval: 2000  # ours
