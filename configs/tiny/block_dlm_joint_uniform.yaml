# The joint model, trained on for decoding by confidence. Tilted masks seldom hide a token to the left of a visible one,
# so in blocks of 16 it had overlooked an EOS that was filled in early.
model:
  class_path: lit_dlm.BlockDLM
  init_args:
    backbone: configs/tiny/block_dlm_joint.yaml
    block_size: 16
    attention:
      class_path: CausalPrefix
      init_args:
        diffusion_weight: 1.0
        fully_masked: 0.1
    masking: UniformMasking
    optimizer:
      learning_rate: 1.5e-3
      min_lr_ratio: 0.02
      warmup_ratio: 0.03
    sampler:
      threshold: 0.74  # the lowest tried that stayed within 1 point of AR on validation problems
      max_new_tokens: 64
data:
  train: builtin:word_problems:train
  val: builtin:word_problems:val
  test: builtin:word_problems:test
  batch_size: 16
trainer:
  accelerator: cpu
  max_steps: 900
  val_check_interval: 900
