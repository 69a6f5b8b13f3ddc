# Efficient-DLM, Table 1: under a clean prefix, dropping the token shift gains 0.7 points after 50B tokens.
# Design: only the shift varies, at three lengths of training. Each length is a run of its own, with its own schedule.
# For the paper: the curves cross, so that the decode-order loss ends lower without the shift.
# Against it: the shift still leads at a length where both curves are flat.
title: The token shift against the length of training
base: tiny/block_dlm_hard
seeds: [0, 1, 2]
set:
  test.data.batch_size: 128
  data.limit: 256
  model.block_size: 8
  model.sampler.tokens_per_step: 2
grid:
  model.token_shift: [true, false]
  trainer.max_steps: [250, 1000, 2000]
baseline: {model.token_shift: true}
measures: [decode_order_loss, accuracy]
