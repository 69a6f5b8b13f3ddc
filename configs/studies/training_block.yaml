# Efficient-DLM, Fig. 3: a middle block size in training is best, and a good one serves other sizes in decoding.
# Design: only the training block varies, with equal steps. Each model is decoded in blocks of each size, 2 tokens a step.
# For the paper: 8 beats both 4 and 16 at some decoding size other than its own.
# Against it: at every decoding size the best model is the one that trained at that size, or the smallest.
title: Block size in training
base: tiny/block_dlm_hard
seeds: [0, 1, 2]
set:
  test.data.batch_size: 128
  data.limit: 256
  model.sampler.tokens_per_step: 2
grid:
  model.block_size: [4, 8, 16]
  model.sampler.block_size: [4, 8, 16]
baseline: {model.block_size: 8}
measures: [decode_order_loss, accuracy]
figure: {kind: bars}
