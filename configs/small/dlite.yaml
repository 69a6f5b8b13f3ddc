# A drafter for SmolLM2-135M-Instruct, trained on its own answers to GSM8K. Make those first:
#   python main.py predict --ckpt_path HuggingFaceTB/SmolLM2-135M-Instruct --data.predict hub:openai/gsm8k:main:train \
#       --data.limit 1500 --data.batch_size 48 --model.sampler.max_new_tokens 128 --output runs/smollm2_answers.jsonl
model:
  class_path: lit_dlm.DLiteDrafter
  init_args:
    target: HuggingFaceTB/SmolLM2-135M-Instruct
    feature_count: 6
    layers: 2
    width: 192
    head:
      rank: 128
    vocabulary_size: 3000
    anchors: 32
    feature_cache_gb: 5
    recipe:
      class_path: SingleStage  # the paper's three stages: --model.recipe Distillation
    optimizer:
      learning_rate: 2.0e-3
      weight_decay: 0.1
    sampler:
      adaptive: true
data:
  train: runs/smollm2_answers.jsonl
  test: hub:openai/gsm8k:main:test
  val_size: 32
  batch_size: 8
trainer:
  max_epochs: 10
  val_check_interval: 300
