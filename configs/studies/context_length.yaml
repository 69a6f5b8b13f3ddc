# DLite, Tables 2 and 3: beyond the length that they trained at, drafters with history lose τ, and DLite does not.
# Design: the drafters of history_window.yaml, which have seen about 220 tokens, answer the same questions after longer
# and longer conversations. Make those with: python scripts/long_prompts.py runs/smollm2_answers.jsonl
# For the paper: all history falls behind none as the context grows.
# Against it: it stays level or ahead at 4,096 tokens. If a window does, history as such is not what fails.
title: τ against the context's length, on SmolLM2
base: small/dlite
seeds: [0, 1]
set:
  trainer.max_epochs: 4
  trainer.val_check_interval: 750
  model.sampler.adaptive: false
  model.sampler.max_new_tokens: 64
  test.data.batch_size: 8
grid:
  model.history: [0, 128, all]
  earlier tokens:
    0: {data.test: runs/long_prompts/0.jsonl}
    1024: {data.test: runs/long_prompts/1024.jsonl}
    4096: {data.test: runs/long_prompts/4096.jsonl}
measures: [drafter/tau]
