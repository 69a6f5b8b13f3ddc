# SmolLM2-135M-Instruct, converted to continuous diffusion on GSM8K. A local copy: --data.train gsm8k_train.jsonl
model:
  class_path: lit_dlm.SigmaContinuous
  init_args:
    backbone: HuggingFaceTB/SmolLM2-135M-Instruct
    block_size: 16
    initial_endpoints: [-5.0, 6.0]
    cross_entropy_weight: 1.0
    susreg:
      directions: 64  # the paper's 512 would take a CPU as long as the backbone does
    input_learning_rate: 5.0e-4
    head_learning_rate: 1.0e-3
    optimizer:
      learning_rate: 2.0e-4
      min_lr_ratio: 0.1
      warmup_ratio: 0.05
data:
  train: hub:openai/gsm8k:main:train
  test: hub:openai/gsm8k:main:test
  val_size: 16
  max_length: 1024
  batch_size: 2
trainer:
  max_steps: 60
  val_check_interval: 20
