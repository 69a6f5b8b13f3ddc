# DLite for Qwen3-4B (arXiv 2610.23787). Add --config configs/trainer/fsdp.yaml. Make the target's answers first:
#   python main.py predict --ckpt_path Qwen/Qwen3-4B --data.predict hub:HuggingFaceTB/smoltalk:all:train \
#       --model.chat_template_kwargs '{enable_thinking: false}' --model.sampler.max_new_tokens 2048 \
#       --data.batch_size 16 --output runs/qwen3_4b_answers.jsonl
# `paper` marks what the paper or its authors' code gives, and `ours` what they leave open. See docs/paper_configs.md.
model:
  class_path: lit_dlm.DLiteDrafter
  init_args:
    target: Qwen/Qwen3-4B  # paper
    draft_length: 7  # paper: K
    layers: 5  # paper
    feature_count: 12  # paper
    target_layers: dlite  # paper: its code
    normalise_inputs: false  # paper: its code
    mask_token_id: auto  # paper: its code has one frozen row, and we choose which
    layer_config:
      rope_parameters: target  # paper: its code
    composition: sequence  # paper
    history: 0  # paper
    head:
      class_path: SequentialHead  # paper
      init_args:
        rank: 320  # paper
    recipe:
      class_path: Distillation  # paper
      init_args:
        teacher: 8  # paper: epochs
        warm_up: 2  # paper
        stable: 6  # paper
        teacher_loss: stable  # paper: its code; the text has cross-entropy
        start_from_teacher: false  # paper: its code copies only the head
        teacher_window: 512  # ours: the longest window of the paper's ablation
    anchors: 512  # ours
    optimizer:
      learning_rate: 4.0e-4  # ours
      min_lr_ratio: 0.0  # ours
      warmup_ratio: 0.04  # ours
      weight_decay: 0.0  # ours
    chat_template_kwargs: {enable_thinking: false}  # ours
    activation_checkpointing: false  # ours: the target has no backward pass
    torch_compile: true  # ours
    sampler:
      max_new_tokens: 2048  # ours
data:
  train: runs/qwen3_4b_answers.jsonl  # ours: SmolTalk's prompts stand in for the paper's
  max_length: 4096  # ours
  overlong: skip  # ours
  batch_size: 256  # ours
  num_workers: 2  # ours
trainer:
  max_epochs: 16  # paper: 8 + 2 + 6
  num_nodes: 4  # ours
  devices: 8  # ours
  accumulate_grad_batches: 2  # ours
  precision: bf16-mixed  # ours
  gradient_clip_val: 1.0  # ours
  val_check_interval: 2000  # ours
