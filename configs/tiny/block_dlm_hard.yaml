# A plain conversion on the hard setting of the task, where no arm of a study gets everything right.
model:
  class_path: lit_dlm.BlockDLM
  init_args:
    backbone: configs/tiny/autoregressive_hard.yaml  # its run, which is trained first if need be
    block_size: 16
    token_shift: true
    masking:
      class_path: UniformMasking
    optimizer:
      learning_rate: 2.0e-3
      min_lr_ratio: 0.05
      warmup_ratio: 0.05
    sampler:
      class_path: FixedCountSampler
      init_args:
        max_new_tokens: 64
data:
  train: builtin:word_problems_hard:train
  val: builtin:word_problems_hard:val
  test: builtin:word_problems_hard:test
  batch_size: 16
trainer:
  accelerator: cpu
  max_steps: 1000
