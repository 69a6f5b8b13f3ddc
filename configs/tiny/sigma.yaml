# The tiny autoregressive model, converted to continuous diffusion.
model:
  class_path: lit_dlm.SigmaContinuous
  init_args:
    backbone: configs/tiny/autoregressive.yaml
    block_size: 8
    # These three and the optimiser differ from the paper's so that two cores are enough. They were chosen on validation.
    latent_size: 32
    diffusion_weight: 2.0
    late_diffusion_weight: 1.0
    prefix_dropout: 0.0  # guidance gains nothing here, and blocks without a prefix would make half of the loss
    cross_entropy_weight: 3.0  # not in the paper: see sigma_paper_loss.yaml
    susreg:
      weight: 0.05
      directions: 64
    geometry_learning_rate: 5.0e-3
    input_learning_rate: 3.0e-3
    head_learning_rate: 1.0e-2
    optimizer:
      learning_rate: 3.5e-3
      weight_decay: 0.0
      min_lr_ratio: 0.05
      warmup_ratio: 0.05
    sampler:
      steps: 16
      guidance: 1.0
      score_temperature: 0.4
      max_new_tokens: 64
data:
  train: builtin:word_problems:train
  val: builtin:word_problems:val
  test: builtin:word_problems:test
  batch_size: 16
trainer:
  accelerator: cpu
  max_steps: 3000
  val_check_interval: 1500
