# The joint model, distilled for tokens a pass on the answers that it started from. Make those first:
#   python main.py predict --ckpt_path runs/tiny-autoregressive --data.predict builtin:word_problems:train \
#       --data.limit 8000 --data.batch_size 256 --output runs/tiny_answers.jsonl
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
    masking: DecodeOrderMasking
    distilling:
      entropy_weight: 1.0
    optimizer:
      learning_rate: 1.5e-3
      min_lr_ratio: 0.02
      warmup_ratio: 0.03
    sampler:
      threshold: 0.9
      sliding: true
      max_new_tokens: 64
data:
  train: runs/tiny_answers.jsonl
  val: builtin:word_problems:val
  test: builtin:word_problems:test
  batch_size: 16
trainer:
  accelerator: cpu
  max_steps: 800
  val_check_interval: 800
