# Sigma-8B, fine-tuned on answers (arXiv 2610.02665v1). Run sigma_8b.yaml first.
# Add --config configs/trainer/fsdp.yaml.
# `paper` marks what the paper gives, and `ours` what it leaves open. See docs/paper_configs.md.
model:
  class_path: lit_dlm.SigmaContinuous
  init_args:
    backbone: runs/paper-sigma_8b  # paper: its own base model
    chat_template_kwargs:  # ours: a base model has no template, and the suite sigma_instruct needs one
      chat_template: "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content + eos_token }}{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"  # ours
    freeze_geometry: true  # paper
    diffusion_weight: 0.3  # ours: where the base run ended
    late_diffusion_weight: 0.3  # ours
    self_conditioning: 0.25  # ours: as in the base run
    prefix_dropout: 0.1  # ours: an answer always has a prompt, so nothing else trains guidance's second branch
    cross_entropy_weight: 0.0  # paper
    input_learning_rate: 2.5e-6  # ours: the backbone's
    head_learning_rate: 2.5e-6  # ours: the backbone's
    optimizer:
      learning_rate: 2.5e-6  # paper
      min_lr_ratio: 0.1  # ours
      warmup_ratio: 0.01  # ours
      weight_decay: 0.1  # ours
    activation_checkpointing: true  # ours: selective needs more than 80 GB, or ranks_per_sequence 2
    torch_compile: true  # ours
    sampler:
      steps: 32  # paper: DDIM-32. Its best scores take 256 steps of DDPM
      guidance: 3.0  # ours: the paper tunes it for each model and number of steps
      score_temperature: 0.3  # ours: likewise
      max_new_tokens: 512  # ours
data:
  train:
    - source: hub:TIGER-Lab/WebInstructSub:train  # ours: a stand-in for instructions
      weight: 0.9  # ours
    - source: hub:microsoft/orca-math-word-problems-200k:train  # ours: a stand-in for worked problems
      weight: 0.1  # ours
  max_length: 4096  # ours
  overlong: skip  # ours
  batch_size: 256  # paper
  num_workers: 2  # ours
trainer:
  max_steps: 8000  # paper
  num_nodes: 4  # ours
  devices: 8  # ours
  accumulate_grad_batches: 4  # ours
  precision: bf16-mixed  # ours
  gradient_clip_val: 1.0  # ours
  val_check_interval: 500  # ours
