# Efficient-DLM, Table 2: masks tilted towards a block's end (λ = 0.1) gain 1.75 points, and more with more tokens a step.
# Design: one conversion with uniform masks is forked, and only the masking varies after that. A seed has the same
# examples and noise in each arm. As in the paper, decoding takes half the training block.
# For the paper: the decode-order loss falls, and by more at 4 tokens a step than at 1.
# Against it: the 95% interval excludes a gain.
title: Position-dependent masking
base: tiny/block_dlm_hard
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]
set:
  test.data.batch_size: 128
  data.limit: 256
  model.backbone: configs/tiny/block_dlm_hard.yaml
  model.optimizer.learning_rate: 1.0e-3
  trainer.max_steps: 200
  model.sampler.block_size: 8
grid:
  masking:
    uniform: {}
    λ = 0.25: {model.masking: TiltedMasking, model.masking.half_life: 0.25}
    λ = 0.1: {model.masking: TiltedMasking, model.masking.half_life: 0.1}
  model.sampler.tokens_per_step: [1, 4]
measures: [decode_order_loss, accuracy]
figure: {kind: bars}
