# A drafter for Qwen3-0.6B, on one 24 GB card. Make the target's answers first:
#   python main.py predict --ckpt_path Qwen/Qwen3-0.6B --data.predict hub:HuggingFaceTB/smoltalk:all:train \
#       --model.chat_template_kwargs '{enable_thinking: false}' --model.sampler.max_new_tokens 512 \
#       --data.batch_size 8 --data.limit 20000 --output runs/qwen3_0.6b_answers.jsonl
model:
  class_path: lit_dlm.DLiteDrafter
  init_args:
    target: Qwen/Qwen3-0.6B
    feature_count: 10
    layers: 5
    head:
      rank: 256
    vocabulary_size: 32000
    anchors: 256
    torch_compile: true
    chat_template_kwargs: {enable_thinking: false}
data:
  train: runs/qwen3_0.6b_answers.jsonl
  max_length: 2048
  overlong: skip
  batch_size: 32
  val_size: 64
trainer:
  max_epochs: 16
  devices: 1
  accumulate_grad_batches: 4
  val_check_interval: 500
